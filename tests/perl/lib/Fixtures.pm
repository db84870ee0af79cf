package Fixtures;

use v5.36;

use Exporter   qw(import);
use File::Find qw(find);
use File::Temp qw(tempdir);
use Test::More ();

use MStore ();

our @EXPORT_OK = qw(anonymous_kib fails listing mappings new_store same scratch slurp spew);

sub scratch ()   { return tempdir( CLEANUP => 1 ) }
sub new_store () { return MStore::Store->new( scratch() . '/store' ) }

sub slurp ($path) {
    open my $file, '<:raw', $path or die "$path: $!";
    local $/ = undef;
    my $bytes = <$file>;
    close $file;
    return $bytes;
}

sub spew ( $path, $bytes ) {
    open my $file, '>:raw', $path or die "$path: $!";
    print {$file} $bytes;
    close $file or die "$path: $!";
    return;
}

sub anonymous_kib () { return ( slurp('/proc/self/status') =~ /^RssAnon:\s+(\d+)/m )[0] }

sub mappings ($path) {
    return scalar grep { index( $_, $path ) >= 0 } split /\n/, slurp('/proc/self/maps');
}

sub listing ($folder) {
    my %sizes;
    find( sub { $sizes{$File::Find::name} = -s if -f }, $folder );
    return \%sizes;
}

sub same ( $got, $expected, $name ) {
    my @both = map {
        [ $_->type->ioname, [ $_->dims ], [ map { "$_" } $_->list ] ]
    } $got, $expected;
    return Test::More::is_deeply( $both[0], $both[1], $name );
}

sub fails ( $work, $kind, $pattern ) {
    my $error = eval { $work->(); 1 } ? 'no error' : $@;
    Test::More::like( ref($error) . ": $error", qr/\AMStore::$kind: .*$pattern/s, "$kind: $pattern" );
    return $error;
}

1;
