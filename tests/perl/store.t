#!/usr/bin/env perl
use v5.36;

use FindBin qw($Bin);
use lib "$Bin/lib";

use PDL;
use Storable qw(nstore);
use Test::More;
use Errno qw(ENOENT);
use Fcntl qw(LOCK_SH);

use Fixtures qw(fails new_store same scratch slurp spew);
use MStore;

my $w = sequence( float, 300, 2 );

sub refs (@versions) {
    return [ map { $_->ref } @versions ];
}

sub read_from_disk () {
    my ($bytes) = slurp('/proc/self/io') =~ /^read_bytes: (\d+)/m;
    return $bytes;
}

sub held ($path) {
    open my $lock, '<', $path or die "$path: $!";
    flock $lock, LOCK_SH or die "$path: $!";
    return $lock;
}

subtest 'the first load after a direct save is cold' => sub {
    my $store = new_store();
    open my $stat, '-|', qw(stat -f -c %T), scratch() or die "stat: $!";
    my $kind = <$stat>;
    close $stat or die "stat: $?";
    plan skip_all => 'the temporary folder is not on a disk' if $kind =~ /tmpfs/;
    for my $direct ( 0, 1 ) {
        my $large   = sequence( double, 1 << 20 ) + $direct / 2;
        my $version = $store->save( 'm', { w => $large }, direct => $direct );
        my $before  = read_from_disk();
        ok( all( $store->load($version)->{w} == $large ) );
        cmp_ok( read_from_disk() - $before, $direct ? '>' : '<', 7 << 20 );
    }
};

subtest 'history' => sub {
    my $store = new_store();
    my $one   = $store->save( 'org/m', { w => $w }, tags => ['base'], metadata => { step => 1 }, expect => 0 );
    is_deeply( [ "$one", $one->name, $one->number, $one->tags ], [ 'org/m:v1', 'org/m', 1, 'base' ] );
    cmp_ok( abs( $one->created - time ), '<', 60 );
    is( $one->bytes_added, 2400 );
    my $two = $store->derive( $one, tensors => { b => pdl(1) }, expect => $one );
    is_deeply( $two->metadata, { step => 1 } );
    fails( sub { $store->save( 'org/m', {}, expect => $_ ) }, 'ConflictError', 'org/m' ) for $one, 0;

    is( $store->derive( 'org/m', 'small', delete => 'w' )->ref, 'small:v1' );
    is_deeply( [ $store->names ],                   [ 'org/m',    'small' ] );
    is_deeply( refs( $store->log('org/m') ),        [ 'org/m:v2', 'org/m:v1' ] );
    is_deeply( $store->diff( $one, $two )->{added}, ['b'] );
    is( $store->tag( $two, 'best' ), $store->resolve('org/m:best') );

    my $unrelated = new_store();
    $unrelated->save( 'org/m', {} );
    fails( sub { $unrelated->load($one) }, 'NotFoundError', 'org/m' );

    my $other = new_store();
    is_deeply( [ map { $_->id } $store->copy( [ $one, 'org/m:best' ], $other ) ], [ $one->id, $two->id ] );
    $store->tag( $one, 'live' );
    my $report = $store->copy_with_report( 'org/m:live', $other );
    is_deeply(
        [ $report->{versions}[0]->id, $report->@{qw(moved_bytes moved_tags)} ],
        [ $one->id, 0, ['org/m:live'] ],
        'a report tells what this call did'
    );
    $store->untag( 'org/m', 'live' );
    is_deeply( refs( $store->copy( 'small', $other->path ) ),                     ['small:v1'] );

    is_deeply( refs( $store->prune( 'org/m', keep => '1' ) ), [], 'tagged versions stay' );
    $store->untag( 'org/m', 'base' );
    is_deeply( refs( $store->prune( 'org/m', keep => 1 ) ), ['org/m:v1'] );
    fails( sub { $store->remove('org/m') }, 'ArgumentError', 'all' );

    my $held = $store->load('org/m')->{w};
    is_deeply( refs( $store->remove( $_, all => 1 ) ), [ $_ eq 'small' ? 'small:v1' : 'org/m:v2' ] ) for $store->names;
    cmp_ok( $store->usage->{dead_bytes}, '>=', 2400 );
    cmp_ok( $store->gc( dry_run => 1 )->{freed_bytes}, '>=', 2400 );
    cmp_ok( $store->gc( wait    => 1 )->{freed_bytes}, '>=', 2400 );
    same( $held, $w, 'an ndarray outlives gc' );
};

subtest 'an open model' => sub {
    my $store   = new_store();
    my %files   = ( 'a/b.bin' => "\0\xff" );
    my $version = $store->save( 'm', { layers => [ { w => $w } ], b => pdl(2) }, files => \%files );
    my $model   = $store->open('m');
    is_deeply( [ $model->id, $model->format, $model->count ], [ $version->id, 'mstore', 2 ] );
    is( $model->version, $version );
    is_deeply( [ $model->contains('b'), $model->contains('c') ], [ !!1, !!0 ] );
    is_deeply( $model->files,                                    \%files );
    is_deeply( [ keys $model->tree( select => 'b' )->%* ],       ['b'] );
    is( $model->stats('layers/0/w')->{max}, 599 );
    is( $model->sizes->{logical_bytes},     2410 );
    ok( $model->verify->{ok} );
    ok( $model->diff( $store->open( 'm', mode => 'copy' ), sizes => 1 )->{identical} );

    my ( $path, $offset, $length ) = $model->locate('b');
    is( substr( slurp($path), $offset, $length ), pack 'd', 2 );
    $model->prefetch;
    my $written = $model->get('b');
    $written .= 5;
    $model->evict;
    $model->close;
    is( $written->sclr, 5 );
    fails( sub { $model->get('b') }, 'ArgumentError', q{'m:v1' has been closed} );
};

subtest 'a writer' => sub {
    my $store = new_store();
    $store->writer('dropped')->add( w => $w );
    my $writer = $store->writer( 'm', tags => 't' );
    $writer->add( "w$_", $w + $_ ) for 1, 2;
    fails( sub { $writer->version },              'ArgumentError',    'not committed' );
    fails( sub { $writer->add( bad => [ \1 ] ) }, 'UnsupportedError', q{'bad/0'} );
    is( $writer->commit, $writer->version );
    same( $store->load('m:t')->{w2}, $w + 2, 'streamed' );
    my $aborted = $store->writer('aborted');
    $aborted->abort;
    fails( sub { $aborted->commit }, 'ArgumentError', q{} );
    is_deeply( [ $store->names ], ['m'] );
};

subtest 'versions compare by ref and id' => sub {
    my ( $store, $other ) = ( new_store(), new_store() );
    my @versions = ( $store->save( 'm', [1] ), $store->save( 'm', [1] ), $other->save( 'm', [2] ) );
    is_deeply( [ map { $_ == $store->resolve('m:v1') ? 1 : 0 } @versions ], [ 1, 0, 0 ] );
    ok( $versions[0] != $versions[1] );
};

subtest 'Storable carries handles to another process' => sub {
    my ( $store, $folder ) = ( new_store(), scratch() );
    my $graph
        = MStore::Graph->new( [ { op => 'null', name => '7', attrs => { k => 1 } } ], [ [ 0, 0 ] ], { n => 1 << 40 } );
    my $version = $store->save( '1', { w => $w }, graph => $graph );
    MStore::save_file( { w => $w }, "$folder/m.mstore" );
    nstore( [ $store, $version, $graph, $store->open( '1', verify => 1 ), MStore::open_file("$folder/m.mstore") ],
        "$folder/frozen" );
    $store->save( '1', {} );
    my $script = <<~'PERL';
        my ( $store, $version, $graph, @models ) = retrieve(shift)->@*;
        exit grep { $_ } $store->open($version)->graph == $graph, map { $_->contains('w') } @models;
        PERL
    system $^X, ( map { "-I$_" } @INC ), '-MMStore', '-MStorable', '-e', $script, "$folder/frozen";
    is( $?, 3 << 8 );
    fails( sub { nstore( [ $store->writer('m') ], "$folder/frozen" ) }, 'ArgumentError', 'writer' );
};

subtest 'files and formats' => sub {
    my ( $store, $folder ) = ( new_store(), scratch() );
    my $id = MStore::save_file( { w => $w }, "$folder/a.mstore", metadata => { k => 'v' }, durable => 0 );
    is( MStore::open_file("$folder/a.mstore")->id, $id );
    is_deeply( [ MStore::convert( "$folder/a.mstore", "$folder/b.safetensors" ) ], ["$folder/b.safetensors"] );
    same( MStore::load_file("$folder/b.safetensors")->{w}, $w, 'converted' );
    is_deeply( $store->import_model( "$folder/b.safetensors", 'm' )->metadata, { k => 'v' } );

    my @warnings;
    local $SIG{__WARN__} = sub ($warning) { push @warnings, $warning };
    $store->save( 'm', { w => $w, epoch => 3 } );
    is_deeply( [ $store->export_model( 'm', "$folder/c", format => 'safetensors' ) ], ["$folder/c"] );
    like( ref( $warnings[0] ) . $warnings[0], qr/\AMStore::LossWarning.*epoch/ );
};

subtest 'subtrees' => sub {
    my ( $store, $folder ) = ( new_store(), scratch() );
    $store->save( 'm', { state_dict => { w => $w }, epoch => 3 }, files => { 'a.txt' => 'a', 'b.txt' => 'b' } );
    same( $store->load( 'm', subtree => 'state_dict' )->{w}, $w, 'loaded' );
    is( $store->open('m')->tree( subtree => 'epoch' ), 3 );
    $store->export_model( 'm', "$folder/out", subtree => 'state_dict' );
    same( MStore::load_file( "$folder/out", subtree => 'w' ), $w, 'exported' );
    my $version = $store->import_model( "$folder/out", 'part', exclude => 'a.*', metadata => { k => 'v' } );
    is_deeply( $version->metadata, { k => 'v' } );
    is_deeply( [ MStore::convert( "$folder/out", "$folder/less", exclude => '*.txt' ) ],
        ["$folder/less/model.safetensors"] );
};

subtest 'errors' => sub {
    my ( $store, $folder ) = ( new_store(), scratch() );
    $store->save( 'm', { w => $w } );
    my $error = fails( sub { $store->load('absent') }, 'NotFoundError', 'absent' );
    like( "$error", qr/ at \S*store[.]t line \d+[.]\n\z/ );
    isa_ok( $error, 'MStore::Error' );
    fails( sub { $store->open('m')->get('bias') },  'NotFoundError', 'bias' );
    fails( sub { $store->load(undef) },             'ArgumentError', 'not undef' );
    fails( sub { $store->load( 'm', verfy => 1 ) }, 'ArgumentError', q{no option 'verfy'} );
    fails( sub { $store->load( 'm', 'verify' ) },   'ArgumentError', 'pairs' );
    fails( sub { $store->prune('m') },              'ArgumentError', 'keep' );
    $error = fails( sub { MStore::load_file("$folder/none") }, 'OSError', 'none' );
    is_deeply( [ $error->errno, $error->path ], [ ENOENT, "$folder/none" ] );

    MStore::save_file( { w => $w }, "$folder/good" );
    my $bytes = slurp("$folder/good");
    spew( "$folder/short", substr $bytes, 0, -9 );
    spew( "$folder/foreign", 'no model' x 9 );
    substr $bytes, ( MStore::open_file("$folder/good")->locate('w') )[1] + 9, 1, 'x';
    spew( "$folder/changed", $bytes );
    fails( sub { MStore::load_file("$folder/short") },                  'CorruptError', 'short' );
    fails( sub { MStore::load_file("$folder/foreign") },                'FormatError',  'foreign' );
    fails( sub { MStore::load_file( "$folder/changed", verify => 1 ) }, 'CorruptError', 'changed' );

    local $@ = 'earlier';
    $store->save( 'm', {} );
    is( $@, 'earlier', 'success leaves $@ alone' );    ## no critic (RequireInterpolationOfMetachars)
};

subtest 'progress and signals' => sub {
    my $store = new_store();
    my @seen;
    my $version = MStore::progress( sub ($p) { push @seen, $p->{activity} }, sub { $store->save( 'm', [$w] ) } );
    is_deeply( [ "$version", $seen[-1] ], [ 'm:v1', 'committing' ] );

    my $reason = { stop => 1 };
    my $saving = sub { $store->save( 'm', [ $w + 1 ] ) };
    is(
        eval {
            MStore::progress( sub ($) { die $reason }, $saving );
        } // $@,
        $reason
    );

    # gc waits a minute for this lock, unless the handler runs inside the call.
    my $lock = held( $store->path . '/locks/store' );
    local $SIG{ALRM} = sub { die "interrupted\n" };
    my $start = time;
    alarm 1;
    is( eval { $store->gc( wait => 60 ) } // $@, "interrupted\n" );
    cmp_ok( time - $start, '<', 30 );
    is_deeply( refs( $store->log('m') ), ['m:v1'] );
};

done_testing;
