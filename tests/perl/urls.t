#!/usr/bin/env perl
use v5.36;

use FindBin qw($Bin);
use lib "$Bin/lib";

use Test::More;

use Fixtures qw(fails scratch);
use MStore;

chdir scratch() or die "chdir: $!";

fails( sub { MStore::Store->new('s3://bucket/models') },        'ArgumentError', qr/is a URL/ );
fails( sub { MStore::save_file( { a => 1 }, 's3:/bucket/m' ) }, 'ArgumentError', qr/is a URL/ );
{
    local $ENV{MSTORE_DIR} = 'gs://bucket';
    fails( sub { MStore::Store->new }, 'ArgumentError', qr/is a URL/ );
}
is_deeply( [ glob q{*} ], [], 'no folder is made' );

MStore::Store->new('./s3:/bucket')->save( 'm', { a => 1 } );
ok( -f 's3:/bucket/format', 'a folder that is really named so is reached' );

chdir q{/} or die "chdir: $!";
done_testing;
