package MStore::Writer;

use v5.36;

use Scalar::Util qw(blessed);

use MStore::Arguments qw(refuse);
use MStore::Version   ();

sub _new ( $class, $handle, $store ) { return bless { handle => $handle, store => $store }, $class }

sub _handle ($self) {
    refuse('the writer belongs to the thread that opened it') if !blessed $self->{handle};
    return $self->{handle};
}

sub STORABLE_freeze ( $, $ ) { return refuse('a writer cannot be frozen or cloned') }

sub add ( $self, $name, $tensor ) {
    $self->_handle->add( $name, $tensor );
    return;
}

sub commit ($self) {
    return $self->{version} = MStore::Version->_new( $self->_handle->commit, $self->{store} )->_kept;
}

sub abort ($self) {
    $self->_handle->abort;
    return;
}

sub version ($self) { return $self->{version} // refuse('the writer has not committed') }

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Writer - saves a model one tensor at a time

=head1 SYNOPSIS

    my $writer = $store->writer( 'large', tags => ['draft'] );
    $writer->add( "layer$_", random( float, 4096, 4096 ) ) for 1 .. 100;
    my $version = $writer->commit;

=head1 DESCRIPTION

A writer that is dropped before L</commit> leaves the store as it was. While it is open, C<gc> cannot run.

=head1 METHODS

=head2 add

Consumes the bytes before it returns. Separate calls never tie.

=head2 commit

Commits, and returns the L<MStore::Version>.

=head2 abort

Discards what was added.

=head2 version

What L</commit> returned.

=cut
