#!/usr/bin/env perl
use v5.36;

use FindBin qw($Bin);
use lib "$Bin/lib";

use PDL;
use Test::More;

use Fixtures qw(fails new_store same);
use MStore;

my $store = new_store();
my $w     = sequence( float, 3, 2 );
my $tree  = { a => $w, b => float( 7, 8 ), tied => $w, step => 3 };

sub layout ($saved) {
    my $model = $store->open( $store->save( 'm', $saved ) );
    return [ map { [ $model->info($_)->@{qw(storage offset tied_to)} ] } $model->names ];
}

my $compacted = MStore::compact($tree);
same( $compacted->{$_}, $tree->{$_}, "compact keeps $_" ) for qw(a b tied);
is_deeply( layout($compacted), [ [ 0, 0, undef ], [ 0, 24, undef ], [ 0, 0, 'a' ] ], 'in one storage' );

my $zeros = MStore::zeros_like($compacted);
same( $zeros->{a}, zeroes( float, 3, 2 ), 'zeros_like' );
is_deeply( layout($zeros), layout($compacted), 'with the same layout' );
$zeros->{a} += 1;
is_deeply( [ map { $_->sum->sclr } $zeros->{tied}, $compacted->{a} ], [ 6, 15 ], 'and memory of its own' );

my $rows      = float( [ [ 127, -64, 0 ], [ 2, -254, 100 ] ] );
my $quantised = $store->load( $store->save( 'q', MStore::quantize($rows) ) );
is( $quantised->kind, 'rowwise_int8' );
same( $quantised->parts->{values},    sbyte( [ [ 127, -64, 0 ], [ 1, -127, 50 ] ] ), 'quantize' );
same( MStore::dequantize($quantised), $rows,                                         'dequantize' );
fails( sub { MStore::dequantize($rows) }, 'ArgumentError', 'Composite' );

my ( $whole, $small ) = map { $store->path . "/$_.mstore" } qw(whole small);
MStore::save_file( { w => $rows, b => float( 1, 2 ) }, $whole );
my $report = MStore::convert_quantized( $whole, $small );
is_deeply( [ $report->@{qw(paths bytes_before bytes_after)} ], [ [$small], 32, 38 ], 'convert_quantized' );
same( MStore::dequantize( MStore::load_file($small)->{w} ), $rows, 'writes the composite' );

done_testing;
