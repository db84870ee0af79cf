package MStore::Save;

use v5.36;

use Scalar::Util qw(blessed);

use MStore::Arguments qw(refuse);

sub _new ( $class, $handle, $store ) { return bless { handle => $handle, store => $store }, $class }

sub _handle ($self) {
    refuse('the save belongs to the thread that began it') if !blessed $self->{handle};
    return $self->{handle};
}

sub STORABLE_freeze ( $, $ ) { return refuse('a save cannot be frozen or cloned') }

sub done ($self) { return !!$self->_handle->is_done }

sub result ($self) { return $self->{version} //= $self->{store}->_version( $self->_handle->result( !!1 ) )->_kept }

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Save - a checkpoint on its way into the store

=head1 DESCRIPTION

It comes from L<MStore::Checkpointer/save>. Dropping it does not stop the save.

=head1 METHODS

=head2 done

Whether it has been committed, or has failed.

=head2 result

Waits for that, and returns the L<MStore::Version> or dies.

=cut
