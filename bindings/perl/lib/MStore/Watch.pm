package MStore::Watch;

use v5.36;

use Scalar::Util qw(blessed);

use MStore::Arguments qw(refuse);

sub _new ( $class, $handle, $place, $on_pull = undef ) {
    return bless { handle => $handle, place => $place, on_pull => $on_pull }, $class;
}

sub STORABLE_freeze ( $, $ ) { return refuse('a watch cannot be frozen or cloned') }

sub _advance ( $self, $waiting ) {
    refuse('the watch belongs to the thread that began it') if !blessed $self->{handle};
    my ( $handle, $place, $on_pull ) = $self->@{qw(handle place on_pull)};
    my ( $fields, $pulls ) = $handle->advance($waiting)->@*;
    $on_pull->( $place->_transfer_report($_) ) for $on_pull ? $pulls->@* : ();
    return $fields && $place->_version($fields);
}

sub next ($self) { return $self->_advance( !!1 ) }
sub poll ($self) { return $self->_advance( !!0 ) }

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Watch - follows a ref

=head1 SYNOPSIS

    my $watch = $cache->watch('mlp:live');
    while ( my $version = $watch->next ) {
        serve( $cache->load($version) );
    }

=head1 DESCRIPTION

It comes from the C<watch> of a store, a remote or a cache, or from L<MStore::Store/follow>. It waits for a ref that
does not exist yet, and rides out a remote's outages, with a warning as each begins.

=head1 METHODS

=head2 next

The L<MStore::Version> that the ref names now, and from then on each that it comes to name. A signal handler or a
L<progress|MStore/progress> callback that dies ends the wait, and the watch can be used again.

=head2 poll

Looks once, and does not wait. Undefined if nothing has changed.

=cut
