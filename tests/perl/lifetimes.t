#!/usr/bin/env perl
use v5.36;

use FindBin qw($Bin);
use lib "$Bin/lib";

use PDL;
use Test::More;
use Config qw(%Config);

use Fixtures qw(anonymous_kib fails mappings new_store same scratch);
use MStore;

my $store = new_store();
my $w     = sequence( float, 64, 64 );
$store->save( 'm', { w => $w, tied => $w, turned => $w->transpose, own => $w + 1, note => 'x' x 4096 } );

sub descriptors () { return scalar( () = glob '/proc/self/fd/*' ) }

subtest 'reading 256 MiB copies nothing' => sub {
    my $path = scratch() . '/large.mstore';
    {
        my $large = zeroes( float, 8192, 8192 );
        $large .= sequence( float, 1, 8192 );
        MStore::save_file( { w => $large, turned => $large->transpose }, $path, durable => 0 );
    }
    my $before = anonymous_kib();
    my $tree   = MStore::load_file($path);
    is( $tree->{w}->dsumover->sum,                          8192 * 8192 * 8191 / 2 );
    is( $tree->{turned}->slice(':,0:63')->dsumover->at(63), 8192 * 8191 / 2 );
    my $added = anonymous_kib() - $before;
    cmp_ok( $added, '<', 8 * 1024, "$added KiB of anonymous memory" );
};

subtest 'a slice keeps the mapping, and frees it last' => sub {
    for my $name (qw(w turned own)) {
        my $slice = $store->open('m')->get($name)->slice('(0),(0)');
        ok( mappings( $store->path ), "$name is mapped" );
        is( $slice->sclr, $name eq 'own' ? 1 : 0 );
        undef $slice;
        is( mappings( $store->path ), 0 );
    }
};

subtest '10,000 rounds leak nothing' => sub {
    my $round = sub {
        my $model = $store->open('m');
        my $tree  = $model->tree;
        $tree->{turned} += 1;
        die "found\n" if eval { $model->get( 'x' x 200 ) };
        die "saved\n" if eval { $store->save( 'm', $tree, metadata => { f => \1 } ) };
    };
    $round->() for 1 .. 200;
    my ( $memory, $descriptors ) = ( anonymous_kib(), descriptors() );
    $round->() for 1 .. 10_000;
    my $added = anonymous_kib() - $memory;
    cmp_ok( $added, '<', 256, "$added KiB of anonymous memory" );
    is( descriptors(),            $descriptors );
    is( mappings( $store->path ), 0 );
};

# Runs code when a save comes to it, as a signal handler might at that moment.
package Meanwhile {    ## no critic (Modules::ProhibitMultiplePackages)
    sub TIESCALAR ( $class, $code ) { return bless { code => $code }, $class }
    sub FETCH     ($self)           { $self->{code}->(); return 0 }
}

sub saved_despite ( $ndarray, $code ) {
    my @tree = ( $ndarray, undef );
    tie $tree[1], 'Meanwhile', $code;
    return $store->load( $store->save( 'despite', \@tree ) )->[0];
}

subtest 'memory that a save reads stays where it is' => sub {

    # Large enough for malloc to unmap it when it is freed.
    my $count = 5_000_000;
    my $slice = sequence($count)->slice('-3:');
    same( saved_despite( $slice, sub { $slice->sever } ), $count - 3 + sequence(3), 'a view that is severed' );

    my $derived = bless { PDL => sequence($count) }, 'PDL';
    is( saved_despite( $derived, sub { delete $derived->{PDL} } )->at(-1), $count - 1, 'an object that drops it' );

    for my $change ( sub ($x) { $x->reshape(1) }, sub ($x) { $x->set_datatype( byte->enum ) } ) {
        my $whole = sequence($count);
        my $error;
        my $saved = saved_despite( $whole, sub { $error = eval { $change->($whole); 1 } ? 'none' : $@ } );
        is( $saved->at(-1), $count - 1, 'a change in place' );
        like( $error, qr/mmap/, 'is refused meanwhile' );
        $change->($whole);
        is( $whole->at(0), 0, 'and allowed afterwards' );
    }
};

subtest 'a forked child frees only its own' => sub {
    my $model  = $store->open('m');
    my $mine   = $model->get('w');
    my $writer = $store->writer('streamed');
    $writer->add( w => $w );
    my $child = fork // die "fork: $!";
    if ( !$child ) {
        $mine .= 0;
        exit( $model->get('own')->at( 1, 0 ) == 2 ? 0 : 1 );
    }
    waitpid $child, 0;
    is( $?, 0 );
    same( $mine,                                $w, 'the parent keeps its values' );
    same( $store->load( $writer->commit )->{w}, $w, 'and its writer' );
};

subtest 'a thread frees only its own' => sub {
    plan skip_all => 'this Perl has no threads' if !$Config{useithreads};
    require threads;
    local $PDL::no_clone_skip_warning = 1;    ## no critic (Variables::ProhibitPackageVars)
    my $model = $store->open('m');
    my $tree  = $model->tree;
    my $work  = sub {
        my $copy = $store->save( 'copy', $store->load('m') );
        return join q{ }, $copy->id, eval { $model->names } // $@->message;
    };
    my @threads = map { threads->create($work) } 1 .. 3;
    like( $_->join, qr/\A${\$model->id} .*belongs to the thread/ ) for @threads;
    same( $_, $w, 'the parent keeps its values' ) for $tree->{w}, $model->get('tied');
};

subtest 'a handler may exit in the middle of a save' => sub {
    my $script = <<~'PERL';
        my $writer = MStore::Store->new(shift)->writer('exited');
        $writer->add( w => PDL->sequence(9) );
        MStore::progress( sub { exit 7 }, sub { $writer->commit } );
        PERL
    system $^X, ( map { "-I$_" } @INC ), '-MMStore', '-e', $script, $store->path;
    is( $?, 7 << 8 );
    fails( sub { $store->resolve('exited') }, 'NotFoundError', 'exited' );
};

done_testing;
