#!/usr/bin/env perl
use v5.36;
use utf8;

use FindBin qw($Bin);
use lib "$Bin/lib";

use PDL;
use Test::More;
use Math::BigInt;
use Tie::Hash;

use Fixtures qw(fails listing new_store same scratch);
use MStore;

my $store = new_store();
sub id_of    ($tree) { return $store->save( 'model', $tree )->id }
sub reloaded ($tree) { return $store->load( $store->save( 'model', $tree ) ) }

subtest 'plain values come back' => sub {
    my $tree = { none => undef, list => [ 1, -2.5, '007', [], {} ], yes => !!1, no => !!0, max => ~0, q{} => q{} };
    my $back = reloaded($tree);
    is_deeply( $back, $tree );
    is( id_of($back), id_of($tree) );
    my %ids = map { id_of( [$_] ) => 1 } 1, '1', 1.5 - 0.5, !!1, MStore::Bytes->new('1');
    is( scalar keys %ids, 5, 'an integer, text, a float, a truth and bytes all differ' );

    is( reloaded( MStore::Bytes->new("\0\xff") ),  "\0\xff" );
    is( reloaded( MStore::DType->new('float16') ), 'float16' );
    for my $integer ( map { ( $_, -$_ ) } map { Math::BigInt->new(2)->bpow($_) } 3, 63, 64, 71, 200 ) {
        is( q{} . reloaded($integer), "$integer" );
    }
    my $sparse = reloaded( MStore::Composite->new( 'sparse', { values => pdl( 1, 2 ) }, { rows => 9 } ) );
    is_deeply( [ $sparse->kind, $sparse->attrs ], [ 'sparse', { rows => 9 } ] );
    same( $sparse->parts->{values}, pdl( 1, 2 ), 'parts' );
};

subtest 'hashes are saved in sorted order' => sub {
    my @names = map { "w$_" } 10 .. 60;
    my $model = $store->open( $store->save( 'model', { map { $_ => pdl(1) } reverse @names } ) );
    is_deeply( [ $model->names ], \@names );
    tie my %tied, 'Tie::StdHash';    ## no critic (Miscellanea::ProhibitTies)
    %tied = ( b => 1, a => [2] );
    is( id_of( \%tied ), id_of( { a => [2], b => 1 } ), 'tied ones too' );
};

subtest 'names are characters, however Perl holds them' => sub {
    my ( $narrow, $wide ) = ('café') x 2;
    utf8::downgrade($narrow);
    utf8::upgrade($wide);
    is( id_of( { $narrow => $narrow } ), id_of( { $wide => $wide } ) );
    $store->save( '模型', { $narrow => pdl(1), '重み' => pdl(2), 0 => pdl(3) }, tags => 'été' );
    my $model = $store->open('模型:été');
    is_deeply( [ $model->names ], [ '0', 'café', '重み' ] );
    is( $model->get($_)->sclr, 1 ) for $narrow, $wide;
    is( $model->get(0)->sclr, 3 );
    like( eval { $model->get('無い') } // $@->message, qr/無い/ );

    my $path = scratch() . "/\xff.mstore";
    MStore::save_file( [1], $path );
    ok( -f $path, 'a path is bytes' );
};

subtest 'undecoded UTF-8 is refused, not saved garbled' => sub {
    utf8::encode( my $typed = 'modèle' );
    fails( sub { $store->save( $typed, {} ) }, 'ArgumentError',    'modèle.*use utf8' );
    fails( sub { id_of($_) },                  'UnsupportedError', 'modèle.*use utf8' ) for { $typed => 1 }
    , [$typed];
    utf8::upgrade($typed);
    is_deeply( reloaded( reloaded( { $typed => $typed } ) ), { $typed => $typed }, 'these are characters' );
};

subtest 'a refused tree is named, and changes nothing' => sub {
    my $before = listing( $store->path );
    my $loop   = {};
    $loop->{self} = $loop;
    fails(
        sub {
            id_of( { w => pdl(1), hooks => [ sub { } ] } );
        },
        'UnsupportedError',
        q{'hooks/0'.*CODE}
    );
    fails( sub { id_of( { x => bless {}, 'Layer' } ) },       'UnsupportedError', q{'x'.*class Layer} );
    fails( sub { id_of( { x => \1 } ) },                      'UnsupportedError', q{'x'.*SCALAR} );
    fails( sub { id_of( { x => *STDOUT } ) },                 'UnsupportedError', q{'x'.*glob} );
    fails( sub { id_of( { x => chr 0xd800 } ) },              'UnsupportedError', q{'x'.*UTF-8} );
    fails( sub { id_of( { x => MStore::Bytes->new('重') } ) }, 'UnsupportedError', q{'x'.*above 255} );
    fails( sub { id_of( { x => Math::BigInt->bnan } ) },      'UnsupportedError', q{'x'.*finite} );
    fails( sub { id_of($loop) }, 'UnsupportedError', 'holds itself' );
    is_deeply( listing( $store->path ), $before );
    delete $loop->{self};
};

done_testing;
