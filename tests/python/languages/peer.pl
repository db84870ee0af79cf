#!/usr/bin/env perl
# Usage: peer.pl write STORE NAME, peer.pl read STORE NAME, or peer.pl operations. See test_languages.py.
use v5.36;
use utf8;

use B        qw(svref_2object);
use JSON::PP qw(encode_json);
use PDL;
use Symbol qw(qualify_to_ref);
use mro    ();

use MStore;

sub sample () {
    my %tree = map { MStore::dtype($_) => $_ } map { sequence( $_, 3, 2 ) } sbyte, byte, short, ushort, long, ulong,
        longlong, ulonglong, float, double, cfloat, cdouble;
    $tree{$_} = MStore::as_dtype( sequence( ushort, 3, 2 ), $_ ) for qw(float16 bfloat16);
    $tree{$_} = MStore::as_dtype( sequence( byte,   3, 2 ), $_ )
        for map { "float8_$_" } qw(e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu e4m3 e3m4 e4m3b11fnuz);
    my $base = $tree{float32};
    return {
        %tree,
        bool   => MStore::as_dtype( byte( [ [ 0, 1, 0 ], [ 1, 0, 1 ] ] ), 'bool' ),
        tied   => $base,
        turned => $base->transpose,
        row    => $base->slice(':,(1)'),
        'é'    => [ 1, 2.5, 'ü', !!1, undef, MStore::Bytes->new("\xff") ],
    };
}

sub calls_of ($package) {
    my @names = grep { /\A[a-z]/ && $package->can($_) } keys *{ qualify_to_ref("${package}::") }->%*;
    return grep { svref_2object( $package->can($_) )->GV->STASH->NAME eq $package } @names;
}

sub methods_of ($class) {
    return [ map { calls_of($_) } mro::get_linear_isa($class)->@* ];
}

my ( $action, $path, $name ) = @ARGV;
if ( $action eq 'operations' ) {
    my @classes = map { /\A([A-Z]\w+)::\z/ } keys %MStore::;
    say encode_json( { q{} => [ calls_of('MStore') ], map { $_ => methods_of("MStore::$_") } @classes } );
    exit;
}

my $store = MStore::Store->new($path);
if ( $action eq 'write' ) {
    $store->save( $name, sample() );
    exit;
}
my $model = $store->open($name);
for my $key ( $model->names ) {
    my $tensor = $model->get($key);
    my $shape  = join q{}, map { "$_," } reverse $tensor->dims;
    say join q{ }, $key, MStore::dtype($tensor), $shape, unpack 'C*', $tensor->copy->get_dataref->$*;
}
$store->save( 'again', $store->load($name) );
