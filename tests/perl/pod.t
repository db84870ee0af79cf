#!/usr/bin/env perl
use v5.36;

use B            qw(svref_2object);
use Pod::Checker qw(podchecker);
use Symbol       qw(qualify_to_ref);
use Test::More;

use MStore;

for my $file ( sort grep { /\AMStore\b/ && !/Native/ } keys %INC ) {
    my $package = $file =~ s/[.]pm\z//r =~ s{/}{::}gr;
    my $checker = Pod::Checker->new( -quiet => 1 );
    $checker->parse_from_file( $INC{$file}, \*STDERR );
    is( $checker->num_errors, 0, "$package has sound POD" );

    next if $package =~ /::(?:Place|History)\z/;    # MStore::Store documents their calls.

    my %documented = map  { $_ => 1 } $checker->node;
    my @public     = grep { /\A[a-z]/ && $package->can($_) } keys *{ qualify_to_ref("${package}::") }->%*;
    my @own        = grep { svref_2object( $package->can($_) )->GV->STASH->NAME eq $package } @public;
    push @own, grep { /\A[a-z]/ && $package->can($_) && !UNIVERSAL->can($_) } keys %MStore::Place::,
        keys %MStore::History::
        if $package eq 'MStore::Store';
    is_deeply( [ grep { !$documented{$_} } sort @own ], [], "$package documents every public call" );
}

done_testing;
