#!/usr/bin/env perl
use v5.36;

use FindBin qw($Bin);
use lib "$Bin/lib";

use PDL;
use Test::More;

use Fixtures qw(fails new_store scratch);
use MStore;

my $store = new_store();
$store->save( 'm', { w => sequence(3), ids => long( 1, 2 ) }, files => { 'config.json' => '{}' } );

my $path = $store->checkout('m');
is( -s "$path/config.json", 2, 'a checkout is a folder with the files' );
is_deeply( [ MStore::load_file($path)->{w}->list ], [ 0, 1, 2 ], 'and the weights' );
cmp_ok( $store->usage->{checkout_bytes}, '>', 0, 'usage counts it' );
fails( sub { $store->checkout( 'm', format => 'nonesuch' ) }, 'ArgumentError', 'no format' );

my $folder = scratch() . '/checkouts';
like( $store->checkout( 'm', format => 'mstore', cache_dir => $folder ), qr{\A\Q$folder\E/.*[.]mstore\z}, 'cache_dir' );

$store->push( $store->path . '-remote', 'm' );
my $cache = MStore::Cache->new( $store->path . '-remote', $store->path . '-cache' );
is( -s $cache->checkout('m') . '/config.json', 2, 'a cache has it too' );

my $tree = $store->load( 'm', dtype => 'float32' );
is_deeply( [ map { MStore::dtype( $tree->{$_} ) . q{} } qw(w ids) ], [qw(float32 int32)], 'dtype converts only floats' );

$store->remove( 'm', all => 1 );
is( $store->gc( repack => 0 )->{repacked_segments}, 0, 'gc takes repack' );
ok( !-e $path, 'and removes the checkout' );

system 'chmod', '-R', 'u+w', $folder, $cache->path;
done_testing;
