#!/usr/bin/env perl
# Usage: examples/read.pl STORE REF
# Reads every byte of every tensor of a model, and says how little memory that took.
use v5.36;

use Encode     qw(decode);
use List::Util qw(first);
use PDL::Lite;

use MStore;

sub anonymous_mib () {
    open my $status, '<', '/proc/self/status' or die "/proc/self/status: $!\n";
    my $line = first { /\ARssAnon:/ } <$status>;
    close $status;
    return ( split q{ }, $line )[1] / 1024;
}

# PDL's sum copies its argument, and so does a reduction that widens the type. This does neither.
sub touch ($tensor) {
    return if $tensor->isempty;
    $tensor = $tensor->type->real ? $tensor->maximum : $tensor->sumover while $tensor->ndims;
    return;
}

if ( @ARGV != 2 ) {
    say {*STDERR} 'usage: examples/read.pl STORE REF';
    exit 2;
}
my $before = anonymous_mib();
my $model  = MStore::Store->new( $ARGV[0] )->open( decode( 'UTF-8', $ARGV[1] ) );
my ( $bytes, @tensors ) = 0;
for my $name ( $model->names ) {
    push @tensors, $model->get($name);
    touch( $tensors[-1] );
    $bytes += $model->info($name)->{nbytes};
}
printf "Perl read %d tensors, %.1f MiB, adding %.1f MiB of anonymous memory\n",
    scalar @tensors, $bytes / 2**20, anonymous_mib() - $before;
