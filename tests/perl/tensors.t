#!/usr/bin/env perl
use v5.36;

use FindBin qw($Bin);
use lib "$Bin/lib";

use PDL;
use Test::More;

use Fixtures qw(fails mappings new_store same);
use MStore;

my $store = new_store();
sub reloaded ($tree) { return $store->load( $store->save( 'model', $tree ) ) }

subtest 'every type and shape comes back' => sub {
    for my $type ( sbyte, byte, short, ushort, long, ulong, longlong, ulonglong, float, double, cfloat, cdouble ) {
        my %tree = ( grid => sequence( $type, 4, 3, 2 ), one => pdl( $type, 7 ), empty => zeroes( $type, 3, 0 ) );
        my $back = reloaded( \%tree );
        same( $back->{$_}, $tree{$_}, "$type $_" ) for sort keys %tree;
    }
    same( reloaded( sequence( indx, 3 ) ), sequence( longlong, 3 ), 'indx is int64' );
};

subtest 'dimensions are reversed' => sub {
    my $info = $store->open( $store->save( 'model', { w => sequence( float, 3, 2 ) } ) )->info('w');
    is_deeply( [ $info->@{qw(dtype shape strides)} ], [ 'float32', [ 2, 3 ], [ 3, 1 ] ] );
};

subtest 'views keep their values, alone and together' => sub {
    my $base  = sequence( 6, 5, 4 );
    my %views = (
        transposed => $base->xchg( 0, 2 ),
        reversed   => $base->slice('-1:0,:,-1:0'),
        gapped     => $base->slice('1:-1:2,(2)'),
        repeated   => $base->slice(':,(1),(1)')->dummy( 1, 3 ),
        diagonal   => $base->slice('0:4')->diagonal( 0, 1 ),
        element    => $base->slice('(1),(2),(3)'),
        diced      => $base->dice( [ 4, 0 ] ),
        clumped    => $base->xchg( 0, 1 )->flat,
    );
    my $version  = $store->save( 'model', { %views, base => $base } );
    my $together = $store->load($version);
    for my $name ( sort keys %views ) {
        same( reloaded( $views{$name} ), $views{$name}, "$name alone" );
        same( $together->{$name},        $views{$name}, "$name together" );
    }
    is( $store->save( 'again', $together )->id, $version->id, 'a load and a save keep the id' );
};

subtest 'ties and compacted groups share, and equal tensors do not' => sub {
    my $w       = sequence( 3, 2 );
    my $version = $store->save( 'model',
        { a => $w, b => $w, equal => $w->copy, row => $w->slice(':,(1)'), turned => $w->transpose } );
    my $model = $store->open($version);
    is( $model->info('b')->{tied_to}, 'a' );
    is( $model->get('a')->address, $model->get('b')->address, 'tied names are one object' );

    my $turned = $model->get('turned');
    is( $turned->sum, 15 );
    $model->get('row') .= 0;
    is_deeply( $model->get('b')->unpdl, [ [ 0, 1, 2 ], [ 0, 0, 0 ] ] );
    is( $turned->sum, 3, 'a view that PDL has already read sees the write' );
    same( $model->get('equal'), $w, 'the equal tensor is apart' );
};

subtest 'a large group shares too, and is freed' => sub {
    my $base  = sequence( 4, 400 );
    my @views = ( ( map { $base->slice(":,($_)") } 0 .. 399 ), $base->slice('-1:0,-1:0:-3')->transpose, $base );
    {
        my $back = reloaded( \@views );
        same( cat( $back->@[ 0 .. 399 ] ), $base, 'rows' );
        same( $back->[$_], $views[$_], 'overlapping views' ) for 400, 401;
        is( $back->[401]->sum, $base->sum );
        $back->[399] .= 0;
        is( $back->[401]->sum,                                $base->sum - $views[399]->sum );
        is( $store->save( 'again', reloaded( \@views ) )->id, $store->save( 'again', \@views )->id );

        # PDL keeps a copy of a view that is not contiguous, and must hear of writes from any other.
        $back->[400]->make_physical;
        $back->[$_] .= 7 for 0, 300;
        is_deeply( [ map { $back->[400]->at( $_, 0 ) } 0, 33, 133 ], [ 0, 7, 7 ] );
    }
    is( mappings( $store->path ), 0 );
};

subtest 'writes reach neither the store nor another load' => sub {
    my $version = $store->save( 'model', { w => sequence( float, 1000 ) } );
    my ( $mine, $theirs ) = map { $store->load($version)->{w} } 1, 2;
    $mine->inplace->sqrt;
    $mine += 1;
    $mine->set( 0, 50 );
    $mine->slice('1') .= 60;
    is_deeply( [ $mine->slice('0:4')->dice( [ 0, 1, 4 ] )->list ], [ 50, 60, 3 ] );
    same( $theirs, sequence( float, 1000 ), 'the other load' );
    ok( $store->verify->{ok} );
    is( reloaded($mine)->at(1), 60, 'a save sees the writes' );
};

subtest 'raw bits keep their dtype' => sub {
    my %cases = (
        bfloat16      => ushort( 0x3f80, 0xc020 ),
        float16       => ushort( 0x3c00, 0xc100 ),
        float8_e4m3fn => byte( 0x38, 0xc2 ),
        float8_e5m2   => byte( 0x3c, 0xc1 ),
    );
    for my $dtype ( sort keys %cases ) {
        my $version = $store->save( 'model', { w => MStore::as_dtype( $cases{$dtype}, $dtype ) } );
        my $bits    = $store->load($version)->{w};
        same( $bits, $cases{$dtype}, "$dtype bits" );
        is( MStore::dtype($bits), $dtype );
        same( MStore::to_float($bits),                  float( 1,    -2.5 ), 'converted' );
        same( MStore::to_float( $bits->slice('-1:0') ), float( -2.5, 1 ),    'a slice converts' );
        same( MStore::to_float( $bits->copy, $dtype ),  float( 1,    -2.5 ), 'a copy converts when named' );
        is( $store->save( 'again', { w => $bits } )->id, $version->id );
        like( MStore::dtype( $cases{$dtype} ), qr/\Auint/, 'the original is unmarked' );
    }
    my $packed
        = $store->open( $store->save( 'model', { w => MStore::as_dtype( byte( [ [0x42] ] ), 'float4_e2m1fn' ) } ) );
    is_deeply( $packed->info('w')->{shape}, [ 1, 2 ] );
    same( MStore::to_float( $packed->get('w') ), float( [ [ 1, 2 ] ] ), 'packed floats' );

    fails( sub { MStore::to_float( ushort( 1, 2 ) ) }, 'ArgumentError', 'name their dtype' );
    fails( sub { MStore::as_dtype( float(1), 'bfloat16' ) }, 'ArgumentError', 'of type ushort, not float' );
    fails( sub { MStore::as_dtype( byte(1),  'float9' ) },   'ArgumentError', 'float9' );
};

subtest 'what cannot be held is refused by name' => sub {
    fails( sub { reloaded( { x => ldouble(1) } ) },               'UnsupportedError', q{'x'.*long double} );
    fails( sub { reloaded( { x => null } ) },                     'UnsupportedError', q{'x'.*null} );
    fails( sub { reloaded( { x => sequence(3)->setbadat(1) } ) }, 'UnsupportedError', q{'x'.*bad values} );
    fails( sub { reloaded( { x => bless {}, 'PDL' } ) },          'UnsupportedError', q{'x'.*no ndarray} );
    fails( sub { $store->$_( 'model', mode => 'readonly' ) }, 'UnsupportedError', 'read-only' ) for qw(load open);
};

done_testing;
