#!/usr/bin/env perl
use v5.36;

use FindBin qw($Bin);
use lib "$Bin/lib";

use PDL::Lite;
use Test::More;

use Fixtures qw(fails new_store same scratch slurp);
use MStore;

sub numbers ($place) {
    return [ map { $_->number } $place->log('run') ];
}

# Its exit status, and what it printed on standard error.
sub run_script ( $store, $code ) {
    my $errors   = scratch() . '/errors';
    my $preamble = 'open STDERR, q{>}, pop; my $store = MStore::Store->new(shift);';
    system $^X, ( map {"-I$_"} @INC ), '-MMStore', '-e', "$preamble $code", $store->path, $errors;
    return [ $?, slurp($errors) ];
}

subtest 'saving, pruning, pushing and resuming' => sub {
    my ( $store, $host, $remote ) = ( new_store(), new_store(), MStore::Remote->new( scratch() . '/remote' ) );
    my $saver = MStore::Checkpointer->new( $store, 'run', keep => 2, remote => $remote->location );
    is( $saver->latest, undef, 'a new run has no checkpoint' );
    my $weight = PDL->sequence(100_000);
    my $tree   = { weight => $weight, tied => $weight };
    my ( @saves, @ids );
    for my $step ( 1 .. 4 ) {
        my @attached = ( metadata => { step => $step }, files => { note => "step $step" } );
        push @ids,   $host->save( 'plain', $tree, @attached )->id;
        push @saves, $saver->save( $tree, @attached, tags => $step == 1 ? ['first'] : [] );
        $weight += 1;
    }
    ok( $saver->wait && $saves[-1]->done, 'wait' );
    is_deeply( [ map { $_->result->id } @saves ],     \@ids,                             'the ids of plain saves' );
    is_deeply( [ numbers($store), numbers($remote) ], [ [ 4, 3, 1 ], [ 4, 3, 2, 1 ] ], 'pruned and pushed' );
    $saver->close;
    fails( sub { $saver->save( {} ) }, 'ArgumentError', 'is closed' );

    my $resumed = MStore::Checkpointer->new( $host, 'run', remote => $remote )->latest;
    is( $resumed->metadata->{step}, 4, 'another host resumes' );
    same( $host->load($resumed)->{weight}, $weight - 1, 'with the weights as they were' );
};

subtest 'failures' => sub {
    my $store = new_store();
    fails( sub { MStore::Checkpointer->new( $store->path, 'run' ) },      'ArgumentError', 'needs an MStore::Store' );
    fails( sub { MStore::Checkpointer->new( $store, 'run', keep => 0 ) }, 'ArgumentError', 'give 1 or more' );
    my $saver = MStore::Checkpointer->new( $store, 'run' );
    $store->save( 'run', {} );
    my $save = $saver->save( {} );
    fails( sub { $save->result }, 'ConflictError', 'another job' );
    fails( sub { $saver->wait },  'ConflictError', 'another job' );
    ok( $saver->wait, 'only once' );
};

subtest 'the end of a script' => sub {
    my $store = new_store();
    my $start = 'our $saver = MStore::Checkpointer->new( $store, q{run} );';
    my $save  = '$saver->save( [ PDL->sequence(1e6) ] );';
    my $fork  = 'exit( eval { $saver->wait } ? 1 : 0 ) if !fork; wait; exit $? >> 8;';
    is_deeply( run_script( $store, "$start $save $fork" ), [ 0, q{} ], 'waits, and a forked child does no harm' );
    is_deeply( numbers($store),                            [1],        'for the commit' );
    for my $ending ( q{}, 'undef $saver;' ) {
        my ( $status, $errors ) = run_script( $store, "$start \$store->save( q{run}, {} ); $save $ending" )->@*;
        like( "$status $errors", qr/\A256 .*another job/, 'tells of a failure' );
    }
};

done_testing;
