#!/usr/bin/env perl
use v5.36;
use utf8;

use FindBin qw($Bin);
use lib "$Bin/lib";

use Config   qw(%Config);
use JSON::PP qw(encode_json);
use PDL;
use Scalar::Util qw(weaken);
use Test::More;

use Fixtures qw(fails new_store same scratch slurp spew);
use MStore;

my ( $created, $destroyed ) = ( 0, 0 );

package Clip {    ## no critic (Modules::ProhibitMultiplePackages)

    sub new ( $class, $attrs ) {
        $created++;
        return bless $attrs, $class;
    }
    sub DESTROY ($)                   { return $destroyed++ }
    sub list_arguments ($)            { return qw(data scale) }
    sub list_outputs ($)              { return [qw(output mask)] }
    sub list_auxiliary_states ($self) { return "seen$self->{limit}" }
}

sub make_clip ($attrs) { return Clip->new($attrs) }

sub names_in ($graph) {
    return [ map { $_->{name} } $graph->nodes ];
}

my $folder = scratch();
my @clips  = map {
    { op => 'Custom', name => "clip$_", param => { op_type => 'clip', limit => "$_" }, inputs => [ [ 0 + $_, 0 ] ] }
} 0 .. 2;
my $old = encode_json(
    { nodes => [ { op => 'null', name => 'x', inputs => [] }, @clips ], arg_nodes => [0], heads => [ [ 3, 0 ] ] } );
my $dense = MStore::Graph->new(
    [
        { op => 'null',     name => 'data' },
        { op => 'null',     name => 'w' },
        { op => 'amp_cast', name => 'cast', attrs => { dtype => 'float16' }, inputs => [ [ 1, 0 ] ] },
        {
            op     => 'FullyConnected',
            name   => 'fç',
            attrs  => { num_hidden => 2, no_bias => 'True' },
            inputs => [ [ 0, 0 ], [ 2, 0 ] ]
        },
    ],
    [ [ 3, 0 ] ],
    { mxnet_version => 10_900 },
);

subtest 'a graph' => sub {
    is_deeply( [ $dense->heads ], [ [ 3, 0, 0 ] ] );
    is_deeply( $dense->attrs,     { mxnet_version => 10_900 } );
    is( $dense->summary->{casts}, 1 );
    like( $dense->to_dot, qr/FullyConnected/ );
    ok( MStore::Graph->from_json( $dense->to_json( remove_amp_cast => 0 ) ) == $dense );
    ok( $dense->without_amp_cast != $dense );
    $dense->save("$folder/g.json");
    ok( MStore::Graph->load("$folder/g.json") == $dense->without_amp_cast, 'save and to_json have one default' );
    ok( MStore::Graph->new( [ $dense->nodes ], [ $dense->heads ], $dense->attrs ) == $dense );

    my $outer = MStore::Graph->new( [ { op => '_CachedOp', name => 'c', subgraphs => [$dense] } ], [ [ 0, 0 ] ] );
    ok( ( $outer->nodes )[0]{subgraphs}[0] == $dense );
    fails( sub { MStore::Graph->from_json('{') }, 'FormatError', q{} );
    fails( sub { MStore::Graph->new( [ { op => 'relu', name => 'loop', inputs => [ [ 0, 0 ] ] } ], [ [ 0, 0 ] ] ) },
        'ArgumentError', 'loop' );
};

subtest 'every save takes a graph' => sub {
    my $store = new_store();
    ok( !$store->open( $store->save( 'bare', {} ) )->graph );
    MStore::save_file( {}, "$folder/g.mstore", graph => $dense );
    ok( MStore::open_file("$folder/g.mstore")->graph == $dense );
    ok( $store->open($_)->graph == $dense )
        for $store->save( 'a', {}, graph => $dense ), $store->writer( 'b', graph => $dense )->commit,
        $store->derive( 'bare', graph => $dense );
    fails( sub { $store->save( 'a', {}, graph => '{}' ) }, 'ArgumentError', 'MStore::Graph' );
};

subtest 'export returns the pair' => sub {
    my ( $store, $w ) = ( new_store(), sequence( float, 3, 2 ) );
    my $model = $store->open( $store->save( 'm', { w => $w }, graph => $dense ) );
    my @pair  = MStore::MXNet::export( $model, "$folder/m", epoch => '12345' );
    is_deeply( \@pair, [ "$folder/m-symbol.json", "$folder/m-12345.params" ] );
    is( slurp( $pair[0] ), slurp("$folder/g.json") );
    same( ( values MStore::load_file( $pair[1] )->%* )[0], $w, 'the parameters' );

    my @chosen = ( "$folder/\xff.json", "$folder/p" );
    is_deeply(
        [
            MStore::MXNet::export(
                $model, 'x',
                symbol_path     => $chosen[0],
                params_path     => $chosen[1],
                remove_amp_cast => 0
            )
        ],
        \@chosen
    );
    like( slurp( $chosen[0] ), qr/amp_cast/ );
    my $bare = $store->open( $store->save( 'bare', { w => $w } ) );
    is_deeply( [ MStore::MXNet::export( $bare, "$folder/b", 7 ) ], [ undef, "$folder/b-0007.params" ] );
};

subtest 'repeated upgrades leave the registration alone' => sub {
    MStore::Ops::register( clip => \&make_clip );
    spew( "$folder/old.json", $old );
    for ( 1 .. 4 ) {
        {
            my $graph     = MStore::Graph->load("$folder/old.json");
            my $instances = $graph->instantiate;
            my %seen      = map { names_in($graph)->[$_] => { $instances->{$_}->%* } } keys $instances->%*;
            is_deeply( \%seen,                            { map { ( "clip$_" => { limit => $_ } ) } 0 .. 2 } );
            is_deeply( [ names_in($graph)->@[ 0 .. 3 ] ], [qw(x clip0_scale clip0_seen0 clip0)] );
            is( ( $graph->nodes )[3]{outputs}, 2 );
        }
        is_deeply( [ MStore::Ops::names() ], ['clip'] );
        is( $destroyed, $created );
    }
    cmp_ok( $created, '>=', 24 );
};

subtest 'a name is replaced only on request, and an instance keeps its factory' => sub {
    fails( sub { MStore::Ops::register( clip => \&make_clip ) }, 'ConflictError', q{'clip'} );
    my $limit   = 'new';
    my $factory = sub ($) { make_clip( { limit => $limit } ) };
    MStore::Ops::register( clip => $factory, replace => 1 );
    weaken $factory;
    my $graph    = MStore::Graph->from_json($old);
    my $instance = $graph->instantiate->{3};
    is( names_in($graph)->[2], 'clip0_seennew' );
    MStore::Ops::unregister('clip');
    ok($factory);
    undef $instance;
    ok( !$factory );
    fails( sub { $graph->instantiate },             'NotFoundError', 'clip' );
    fails( sub { MStore::Ops::unregister('clip') }, 'NotFoundError', q{'clip'} );
};

subtest 'a failing factory passes on its error, and changes nothing' => sub {
    my $reason = { stop => 1 };
    MStore::Ops::register( clip => sub ($attrs) { $attrs->{limit} == 2 ? die $reason : make_clip($attrs) } );
    is( eval { MStore::Graph->from_json($old) } // $@, $reason );
    is_deeply( [ MStore::Ops::names(), $destroyed ], [ 'clip', $created ] );
    MStore::Ops::register( clip => sub ($) { 5 }, replace => 1 );
    fails( sub { MStore::Graph->from_json($old) },      'ArgumentError', q{'clip'.*list_arguments} );
    fails( sub { MStore::Ops::register( other => 5 ) }, 'ArgumentError', 'code reference' );
};

subtest 'threads call their own copy of a factory' => sub {
    plan skip_all => 'this Perl has no threads' if !$Config{useithreads};
    require threads;
    local $PDL::no_clone_skip_warning = 1;    ## no critic (Variables::ProhibitPackageVars)
    MStore::Ops::register( clip => \&make_clip, replace => 1 );
    my @threads = map {
        threads->create( sub { names_in( MStore::Graph->from_json($old) )->[2] } )
    } 1 .. 3;
    is( $_->join, 'clip0_seen0' ) for @threads;
    threads->create( sub { MStore::Ops::register( clip => \&make_clip, replace => 1 ) } )->join;
    fails( sub { MStore::Graph->from_json($old) }, 'ConflictError', 'another thread' );
};

# 'clip' is still registered, which must not disturb the exit.
done_testing;
