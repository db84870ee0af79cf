package MStore::Model;

use v5.36;

use Scalar::Util qw(blessed looks_like_number);

use MStore::Arguments qw(is_a options refuse);
use MStore::Graph     ();
use MStore::Native    ();
use MStore::Version   ();

# $home is as for a version.
sub _new ( $class, $handle, $home = undef ) { return bless( {}, $class )->_adopt( $handle, $home ) }

sub _adopt ( $self, $handle, $home ) {
    my ( $path, $fields ) = ( $handle->path->$*, $handle->version );
    $self->%* = ( handle => $handle, home => $home, name => $fields ? $fields->{ref} : $path, cache => {} );
    $self->{version} = MStore::Version->_new( $fields, $home // $path ) if $fields;
    return $self;
}

sub STORABLE_freeze ( $self, $ ) {
    return ( q{}, $self->_handle->reference, grep { blessed $_ } $self->{home} );
}

sub STORABLE_thaw ( $self, $, $, $reference, $home = undef ) {
    return $self->_adopt( $home ? $home->_handle->reopen($reference) : MStore::Native::reopen($reference), $home );
}

sub _handle ($self) {
    my $handle = $self->{handle};
    refuse("'$self->{name}' has been closed")                                     if !$handle;
    refuse("'$self->{name}' belongs to the thread that opened it; open it again") if !blessed $handle;
    return $handle;
}

sub id       ($self) { return $self->_handle->id }
sub format   ($self) { return $self->_handle->format }
sub metadata ($self) { return $self->_handle->metadata }
sub names    ($self) { return $self->_handle->names->@* }
sub count    ($self) { return $self->_handle->count }
sub sizes    ($self) { return $self->_handle->sizes }

sub verify ( $self, @pairs ) { return $self->_handle->verify( options( \@pairs, 'select' )->{select} ) }

sub version ($self) {
    $self->{version}{metadata} //= $self->metadata if $self->{version} && blessed $self->{handle};
    return $self->{version};
}

sub graph ($self) {
    my $handle = MStore::Native::graph_of( $self->_handle );
    return $handle && MStore::Graph->_wrap($handle);
}

sub contains ( $self, $name ) { return $self->_handle->contains($name) }
sub info     ( $self, $name ) { return $self->_handle->info($name) }
sub stats    ( $self, $name ) { return $self->_handle->stats($name) }

# An lvalue, as PDL's slices are, so that `.=` works on the call.
sub get : lvalue ( $self, $name ) {
    my $ndarray = $self->_handle->get($name)->unpack( $self->{cache} // {} );
    return $ndarray;
}

sub rows : lvalue ( $self, $name, $begin, $end ) {
    my $ndarray = $self->_handle->rows( $name, map { looks_like_number($_) ? 0 + $_ : $_ } $begin, $end )->unpack( {} );
    return $ndarray;
}

sub tree ( $self, @pairs ) {
    my $given = options( \@pairs, qw(select subtree) );
    return $self->_handle->tree( $given->@{qw(select subtree)} )->unpack( $self->{cache} // {} );
}

sub file_names ($self)          { return $self->_handle->file_names->@* }
sub file       ( $self, $name ) { return $self->_handle->file($name)->$* }

sub files ($self) {
    return { map { $_ => $self->file($_) } $self->file_names };
}

sub locate ( $self, $name ) {
    my $found = $self->_handle->locate($name) or return;
    return ( "$found->[0]", $found->@[ 1, 2 ] );
}

sub diff ( $self, $other, @pairs ) {
    refuse('a model can be compared only with another MStore::Model') if !is_a( $other, __PACKAGE__ );
    return $self->_handle->diff( $other->_handle, !!options( \@pairs, 'sizes' )->{sizes} );
}

sub prefetch ($self) {
    $self->_handle->prefetch;
    return;
}

sub evict ($self) {
    $self->_handle->evict;
    return;
}

sub close ($self) {
    delete $self->@{qw(handle cache)};
    return;
}

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Model - an open model

=head1 SYNOPSIS

    my $model  = $store->open('mlp');
    my $weight = $model->get('layers/0/weight');

=head1 DESCRIPTION

Tensors by flat name: a tensor's path in the tree, joined with C</>. A model goes on showing the same bytes
whatever happens to its path or store. Look-ups in one model give the same memory; separate opens never do.
Ndarrays outlive it.

A remote's model fetches each tensor when it is first used, while L</tree> and L</prefetch> fetch many at once.

Reports are hash references, with the fields that they have in Python.

=head1 METHODS

=head2 names

A list of the tensors' flat names, in the order of the tree.

=head2 count

The number of tensors.

=head2 contains

Whether there is a tensor of that name.

=head2 get

The ndarray of that name. Tied names give one object.

=head2 rows

    my $part = $model->rows( $name, $begin, $end );

The part of a tensor from C<$begin> up to C<$end> in its first dimension, which is the ndarray's last. A remote sends
only the chunks that hold it.

=head2 tree

    my $part = $model->tree( select => [ 'encoder/*', 'step' ] );
    my $dict = $model->tree( subtree => 'state_dict' );

The tree as it was saved, or the part of it whose flat names match.

=head2 info

For a name: C<name>, C<dtype>, C<shape>, C<strides>, C<nbytes>, C<storage>, C<offset>, C<tied_to>, C<compacted>,
C<framework>, C<parameter> and C<requires_grad>. The shape is as stored, the reverse of the ndarray's dims.

=head2 stats

For a name: C<min>, C<max>, C<mean> and C<histogram> of the finite values, and the counts C<nans> and
C<infinities>.

=head2 locate

    my ( $path, $offset, $length ) = $model->locate($name);

Where a contiguous tensor lies, if in one run; otherwise an empty list. It holds until the next gc.

=head2 id

Names the content. For a foreign file, the first call reads every byte.

=head2 format

C<mstore>, C<safetensors> and so on.

=head2 version

The L<MStore::Version>; undefined for a file.

=head2 metadata

A hash reference.

=head2 graph

The L<MStore::Graph>; undefined if there is none. It needs no custom operator to be registered.

=head2 file_names

A list of the attached files' names.

=head2 file

The bytes of one attached file.

=head2 files

A hash reference with the bytes of every attached file, as a save takes it.

=head2 sizes

C<logical_bytes>, C<stored_bytes>, and what makes the difference: C<saved_by_ties>, C<saved_by_views>,
C<saved_by_equal_chunks> and C<saved_by_zeros>.

=head2 verify

    my $report = $model->verify( select => 'encoder/*' );

Hashes the stored bytes, or those whose flat names match; writes to ndarrays do not count. The report is that of
L<MStore::Store/verify>.

=head2 diff

    my $report = $model->diff( $other, sizes => 1 );

As L<MStore::Store/diff>, for two open models.

=head2 prefetch

Brings the model into memory now.

=head2 evict

Gives back the pages that can be read again. Written pages stay.

=head2 close

Releases the model's descriptors, as dropping it does.

=cut
