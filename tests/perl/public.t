#!/usr/bin/env perl
# What is released must stay: a call or an option may be added here, but never lost.
use v5.36;

use FindBin qw($Bin);
use lib "$Bin/lib";

use List::Util qw(uniq);
use Symbol     qw(qualify_to_ref);
use Test::More;

use Fixtures qw(new_store);
use MStore;

my %CALLS = (
    q{} => 'as_dtype compact convert convert_quantized dequantize dtype import load_file open_file progress '
        . 'quantize save_file to_float zeros_like',
    Bytes     => 'new',
    Cache     => 'checkout load max_bytes new offline open path remote resolve watch',
    Checkpointer => 'close latest new save wait',
    Composite => 'attrs kind new parts',
    DType     => 'new',
    Error     => 'errno message path',
    Graph     => 'attrs from_json heads instantiate load new nodes save summary to_dot to_json without_amp_cast',
    MXNet     => 'export',
    Model     => 'close contains count diff evict file file_names files format get graph id info locate metadata '
        . 'names prefetch rows sizes stats tree verify version',
    Ops    => 'names register unregister',
    Record => 'args form items new pairs state type',
    Remote => 'diff export_model gc load location log names new open promote prune remove resolve rollback seal tag '
        . 'untag usage verify watch',
    Save  => 'done result',
    Store => 'checkout copy copy_with_report derive diff export_model follow gc import_model load log names new open '
        . 'path promote prune pull push remove resolve rollback save seal tag untag usage verify watch writer',
    Values      => q{},
    Version     => 'bytes_added created id metadata name number ref tags',
    Watch       => 'next poll',
    Writer      => 'abort add commit version',
    LossWarning => q{},
    RemoteError => 'code status',
    map { $_ . 'Error' => q{} } qw(Argument Conflict Corrupt Format Memory NotFound OS Unsupported),
);

sub own_calls ($package) {
    my @names = grep { /\A[a-z]/ && $_ ne 'isa' } keys *{ qualify_to_ref("${package}::") }->%*;
    return grep { *{ qualify_to_ref( $_, $package ) }{CODE} } @names;
}

# What a private base class gives counts as the class's own.
sub calls_of ($name) {
    my $package = $name ? "MStore::$name" : 'MStore';
    my @owners  = ( $package, grep { $package->isa($_) } qw(MStore::History MStore::Place) );
    return join q{ }, sort( uniq( map { own_calls($_) } @owners ) );
}

my @packages = grep { !/\A(?:Arguments|History|Nativec?|Place)\z/ } q{}, map { /\A(\w+)::\z/ } keys %MStore::;
is_deeply( { map { $_ => calls_of($_) } @packages }, \%CALLS, 'the calls' );

my $store  = new_store();
my $graph  = MStore::Graph->new( [ { op => 'null', name => 'x' } ], [ [ 0, 0 ] ] );
my $model  = $store->open( $store->save( 'm', {} ) );
my $remote = MStore::Remote->new( $store->path . '-remote' );
my $saving = 'metadata files graph tags expect direct';

my %objects = (
    self   => $store,
    model  => $model,
    graph  => $graph,
    remote => $remote,
    class  => 'MStore::Cache',
    cache  => MStore::Cache->new( $remote, path => $store->path . '-cache' ),
    saver  => MStore::Checkpointer->new( $store, 'job' ),
);

# Each call, what it takes before its options, and the options.
for my $row (
    [ 'save_file',           'tree path',    'metadata files graph durable' ],
    [ 'load_file',           'path',         'mode verify select subtree dtype' ],
    [ 'open_file',           'path',         'mode verify' ],
    [ 'convert',             'from to',      'format select exclude subtree' ],
    [ 'convert_quantized',   'from to',      'format select exclude subtree' ],
    [ 'Store::save',         'self name x',  $saving ],
    [ 'Store::writer',       'self name',    $saving ],
    [ 'Store::derive',       'self base',    "name tensors delete $saving" ],
    [ 'Store::load',         'self ref',     'mode verify select subtree dtype' ],
    [ 'Store::open',         'self ref',     'mode verify' ],
    [ 'Store::import_model', 'self from to', 'select exclude subtree metadata tags expect direct' ],
    [ 'Store::export_model', 'self ref to',  'format subtree' ],
    [ 'Store::checkout',     'self ref',     'format cache_dir' ],
    [ 'Store::remove',       'self ref',     'all' ],
    [ 'Store::prune',        'self name',    'keep older_than dry_run' ],
    [ 'Store::tag',          'self ref tag', 'expect' ],
    [ 'Store::promote',      'self ref tag', 'keep expect' ],
    [ 'Store::watch',        'self ref',     'interval' ],
    [ 'Store::push',         'self to refs', 'all base compress expect' ],
    [ 'Store::pull',         'self at refs', 'all name verify' ],
    [ 'Store::follow',       'self at ref',  'all name verify interval on_pull' ],
    [ 'Remote::gc',          'remote',       'dry_run grace repack' ],
    [ 'Cache::new',          'class remote', 'path max_bytes offline' ],
    [ 'Cache::checkout',     'cache ref',    'format cache_dir' ],
    [ 'Checkpointer::new',   'new self job', 'keep remote patience direct' ],
    [ 'Checkpointer::save',  'saver tree',   'metadata files graph tags' ],
    [ 'Store::gc',           'self',         'dry_run wait repack' ],
    [ 'Store::diff',         'self old new', 'sizes' ],
    [ 'Model::tree',         'model',        'select subtree' ],
    [ 'Model::verify',       'model',        'select' ],
    [ 'Model::diff',         'model model',  'sizes' ],
    [ 'Graph::to_json',      'graph',        'remove_amp_cast' ],
    [ 'Graph::save',         'graph path',   'remove_amp_cast' ],
    [ 'Graph::summary',      'graph',        'parameters' ],
    [ 'Ops::register',       'name factory', 'replace' ],
    [ 'MXNet::export',       'model prefix', 'epoch symbol_path params_path remove_amp_cast deduplicate' ],
    )
{
    my ( $name, $arguments, $options ) = $row->@*;
    my ( $package, $method ) = "MStore::$name" =~ /\A(.*)::(.*)\z/;
    my $call    = $package->can($method);
    my $message = eval {
        $call->( ( map { $objects{$_} // $_ } split q{ }, $arguments ), unknown => 1 );
    } // $@->message;
    is( $message =~ tr/,//dr, "there is no option 'unknown'; choose from $options", $name );
}

for my $module (qw(Store Graph Remote Cache)) {
    my $script = 'my $s = MStore::Store->new(shift); exit $s->load( $s->save( "n", PDL->new(7) ) )->sclr';
    system $^X, ( map { "-I$_" } @INC ), "-MMStore::$module", '-e', $script, $store->path;
    is( $?, 7 << 8, "MStore::$module works without 'use MStore'" );
}

done_testing;
