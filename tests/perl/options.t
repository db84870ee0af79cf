#!/usr/bin/env perl
use v5.36;

use FindBin qw($Bin);
use lib "$Bin/lib";

use PDL;
use Test::More;

use Fixtures qw(fails new_store scratch);
use MStore;

# As if the module itself had mistyped a key, which its own check of a caller's options would not see.
my $store = new_store();
my $tree  = { w => sequence(3) };
my $file  = scratch() . '/options.mstore';
$store->save( 'm', $tree );

fails( sub { $store->_handle->save( 'new', $tree, undef, { tag => 'a' } ) }, 'ArgumentError', q{no option 'tag'} );
is_deeply( [ $store->names ], ['m'], 'nothing was saved' );
fails( sub { $store->_handle->gc( { dryrun => undef } ) }, 'ArgumentError', q{no option 'dryrun'} );
fails( sub { MStore::Native::save_file( $tree, $file, undef, { sync => 1 } ) }, 'ArgumentError', q{no option 'sync'} );
ok( !-e $file, 'nothing was written' );

done_testing;
