#!/usr/bin/env perl
use v5.36;
use utf8;

use FindBin qw($Bin);
use lib "$Bin/lib";

use Config;
use if $Config{useithreads}, 'threads';

use IO::Socket::INET ();
use PDL;
use POSIX    qw(_exit);
use Storable qw(dclone);
use Test::More;

use Fixtures qw(fails new_store same scratch spew);
use MStore;

sub refs (@versions) {
    return [ map { $_->ref } @versions ];
}

sub tags_of ($place) {
    my %numbers;
    for my $version ( $place->log('m') ) { $numbers{$_} = $version->number for $version->tags }
    return \%numbers;
}

sub weights ($step) { return sequence( float, 100, 50 ) + $step }

# A store with three versions of "m", and a remote that has the first $pushed of them.
sub store_and_remote ($pushed) {
    my ( $store, $remote ) = ( new_store(), MStore::Remote->new( scratch() . '/remote' ) );
    my @versions = map { $store->save( 'm', { w => weights($_), step => $_ }, metadata => { step => $_ } ) } 1 .. 3;
    $store->push( $remote, $_ ) for @versions[ 0 .. $pushed - 1 ];
    return ( $store, $remote );
}

subtest 'push and pull' => sub {
    my ( $store, $remote ) = store_and_remote(0);
    my $report = $store->push( $remote->location, 'm:v1', compress => 0, expect => 0 );
    is_deeply( [ $report->@{qw(moved_bytes raw_bytes logical_bytes)} ], [ (20_000) x 3 ] );
    is_deeply( $report->{versions}[0]->metadata,                        { step => 1 } );
    fails( sub { $store->push( $remote, 'm:v2', expect => 0 ) }, 'ConflictError', 'm' );
    is_deeply( $store->push( $remote, 'm:v2', base => 0, expect => $report->{versions}[0] )->{bases}, [q{}] );
    $store->tag( 'm:v3', 'live' );
    $report = $store->push( $remote, ['m:live'], base => $store->resolve('m:v1') );
    is_deeply( [ $report->@{qw(bases moved_tags)} ], [ ['m:v1'], ['m:live'] ] );
    is( $store->push( $remote, 'm', all => 1 )->{moved_bytes}, 0 );

    my $other = new_store();
    is_deeply( refs( $other->pull( $remote, [ 'm:v3', $remote->resolve('m:v1') ] )->{versions}->@* ), [qw(m:v3 m:v1)] );
    same( $other->load('m')->{w}, weights(3), 'the newest stays the newest' );
    $other->save( 'é', {} );
    fails( sub { $other->pull( $remote, 'm:v1', name => 'é' ) }, 'ConflictError', 'name' );
    $other->pull( $remote->location, 'm', all => 1, name => 'ü', verify => 1 );
    is( $other->seal('ü:live'),                               $remote->seal('m') );
    is( $remote->load( 'm@' . $store->seal('m:v2') )->{step}, 2 );
};

for my $kind (qw(store remote)) {
    subtest "the history of a $kind" => sub {
        my $place = ( store_and_remote(3) )[ $kind eq 'remote' ];
        my $first = $place->promote( 'm:v1', 'live', expect => 0 );
        $place->promote( 'm:v2', 'live', expect => $first );
        fails( sub { $place->$_( 'm:v3', 'live', expect => $first ) }, 'ConflictError', 'live' ) for qw(tag promote);
        $place->promote( 'm:v3', 'live', keep => '1' );
        is_deeply( tags_of($place), { live => 3, 'live~1' => 2 } );
        is( $place->rollback( 'm', 'live' )->ref, 'm:v2' );

        is_deeply( refs( $place->prune( 'm', keep => 1, older_than => '3600.5' ) ), [] );
        is_deeply( refs( $place->prune( 'm', keep => 1, $_->@* ) ), ['m:v1'] ) for [ dry_run => 1 ], [];
        is_deeply( [ $place->diff( 'm:v2', 'm:v3' )->{changed}, $place->names ], [ ['w'], 'm' ] );
        ok( $place->verify->{ok} );

        my $watch = $place->watch( 'm:live', interval => 0.01 );
        is_deeply( [ $watch->next->ref, $watch->poll ], [ 'm:v2', undef ] );
        my $stop = sub ($) { die "stopped\n" };
        is(
            eval {
                MStore::progress( $stop, sub { $watch->next } );
            } // $@,
            "stopped\n"
        );
        $place->tag( 'm:v3', 'live' );
        is_deeply( $watch->next->metadata, { step => 3 } );
    };
}

subtest 'upkeep and export' => sub {
    my ( $store, $remote ) = store_and_remote(1);
    my $path = scratch() . '/m.mstore';
    is_deeply( [ $remote->export_model( 'm', $path ) ], [$path] );
    is( MStore::open_file($path)->id, $store->resolve('m:v1')->id );
    is( $remote->usage->{raw_bytes},  20_000 );
    $remote->remove( 'm', all => 1 );
    cmp_ok( $remote->gc( grace => 0, $_->@* )->{freed_bytes}, '>', 0 ) for [ dry_run => 1 ], [];
    is( $remote->usage->{stored_bytes}, 0 );
};

for my $kind (qw(remote cache)) {
    subtest "reading from a $kind" => sub {
        my ( $store, $remote ) = store_and_remote(2);
        my $source = $kind eq 'remote' ? $remote : MStore::Cache->new( $remote, scratch() . '/c', max_bytes => '1e6' );
        my $model  = $source->open('m');
        same( $model->rows( 'w', '3', 5 ), weights(2)->slice(':,3:4'), 'rows' );
        is_deeply( $source->load( 'm:v1', select => 'step' ), { step => 1 } );

        my $frozen = [ $source, $model, $source->resolve('m:v1') ];
        $store->push( $remote, 'm' );
        my @thawed = dclone($frozen)->@*;
        is( $thawed[0]->load('m')->{step}, 3 );
        same( $thawed[1]->get('w'), weights(2), 'a thawed model has the same bytes' );
        is_deeply( $thawed[2]->metadata, { step => 1 } );

        my $child = fork // die "fork: $!";
        _exit( $model->get('w')->at( 0, 0 ) + $source->load('m')->{step} ) if !$child;
        waitpid $child, 0;
        is( $? >> 8, 5, 'a forked child goes on' );

        return if !$Config{useithreads};
        local $PDL::no_clone_skip_warning = 1;    ## no critic (Variables::ProhibitPackageVars)
        my $version = $source->resolve('m:v2');
        is( threads->create( sub { $source->load('m')->{step} + $version->metadata->{step} } )->join, 5 );
    };
}

subtest 'a cache keeps its settings' => sub {
    my ( undef, $remote ) = store_and_remote(2);
    local $ENV{MSTORE_CACHE} = scratch();
    my $cache = MStore::Cache->new( $remote->location );
    $cache->load('m:v1');
    my $offline = dclone( MStore::Cache->new( $remote, $cache->path, offline => 1, max_bytes => 30_000 ) );
    is_deeply( [ $offline->remote->location, $offline->max_bytes ], [ $remote->location, 30_000 ] );
    is( $offline->load('m')->{step}, 1 );
};

subtest 'follow' => sub {
    my ( $store, $remote ) = store_and_remote(0);
    my ( $other, @moved )  = new_store();
    my $watch
        = $other->follow( $remote, 'm', name => 'n', on_pull => sub ($report) { push @moved, $report->{raw_bytes} } );
    is( $watch->poll, undef );
    for my $step ( 1, 2 ) {
        $store->push( $remote, "m:v$step" );
        same( $other->load( $watch->next )->{w}, weights($step), "step $step" );
    }
    is_deeply( [ @moved, $other->names ], [ 20_000, 20_000, 'n' ] );
};

subtest 'a watch warns while it waits' => sub {
    my ( $store, $remote ) = store_and_remote(1);
    my $watch = $remote->watch( 'm', interval => 0.01 );
    $watch->next;
    $store->push( $remote->location, 'm' );
    my $root = $remote->location . '/root';
    rename $root, "$root.sound" or die "rename: $!";
    spew( $root, 'half a copy' );

    local $SIG{__WARN__} = sub ($warning) { rename "$root.sound", $root if ref $warning eq 'MStore::LossWarning' };
    local $SIG{ALRM}     = sub { die "no warning came\n" };
    alarm 60;
    is( $watch->next->ref, 'm:v3' );
    alarm 0;
};

subtest 'a server that refuses' => sub {
    my $socket = IO::Socket::INET->new( LocalAddr => '127.0.0.1', Listen => 5 ) or die "listen: $!";
    my $server = fork // die "fork: $!";
    while ( !$server && ( my $client = $socket->accept ) ) {
        1 while ( readline($client) // q{} ) =~ /\S/;
        my $body = '<Error><Code>AccessDenied</Code></Error>';
        print {$client} "HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: ", length $body,
            "\r\n\r\n$body";
    }
    _exit(0) if !$server;
    local %ENV = (
        AWS_ENDPOINT_URL            => 'http://127.0.0.1:' . $socket->sockport,
        AWS_ACCESS_KEY_ID           => 'testkey',
        AWS_SECRET_ACCESS_KEY       => 'testsecret',
        AWS_EC2_METADATA_DISABLED   => 'true',
        AWS_CONFIG_FILE             => '/dev/null',
        AWS_SHARED_CREDENTIALS_FILE => '/dev/null',
    );
    my $error = fails( sub { MStore::Remote->new('s3://bucket/models')->names }, 'RemoteError', '403' );
    kill KILL => $server;
    waitpid $server, 0;
    is_deeply( [ $error->status, $error->code ], [ 403, 'AccessDenied' ] );
};

subtest 'mistakes' => sub {
    my ( $store, $remote ) = store_and_remote(1);
    fails( sub { $store->push( $_, 'm' ) },                        'ArgumentError', 'a remote is' ) for $store, undef;
    fails( sub { $store->copy( 'm', $remote ) },                   'ArgumentError', 'use push' );
    fails( sub { $store->follow( $remote, 'm', on_pull => 1 ) },   'ArgumentError', 'code reference' );
    fails( sub { $remote->gc( grace => '1d' ) },                   'ArgumentError', q{'grace' must be seconds} );
    fails( sub { $remote->open('m')->rows( 'w', 0.5, 2 ) },        'ArgumentError', 'whole number' );
    fails( sub { MStore::Cache->new( $remote, 's3://bucket/c' ) }, 'ArgumentError', 'is a URL' );
    fails( sub { dclone( $remote->watch('m') ) },                  'ArgumentError', 'cannot be frozen' );
};

done_testing;
