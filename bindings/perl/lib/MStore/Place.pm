package MStore::Place;

use v5.36;

use Scalar::Util qw(blessed);

use MStore::Arguments qw(name_text opening options path_text);
use MStore::Model     ();
use MStore::Version   ();
use MStore::Watch     ();

sub _new ( $class, $handle, @settings ) {
    return bless { handle => $handle, path => $handle->path->$*, settings => \@settings }, $class;
}

# A new thread gets no copy of the handle, and nor does a thawed object.
sub _handle ($self) {
    $self->{handle} = $self->_new_handle if !blessed $self->{handle};
    return $self->{handle};
}

sub STORABLE_freeze ( $self, $ ) { return ( q{}, [ $self->{path}, $self->{settings}->@* ] ) }

sub STORABLE_thaw ( $self, $, $, $frozen ) {
    ( $self->{path}, $self->{settings}->@* ) = $frozen->@*;
    return;
}

sub _home    ($self)            { return $self }
sub _version ( $self, $fields ) { return MStore::Version->_new( $fields, $self->_home ) }

sub _versions ( $self, $all ) {
    return map { $self->_version($_) } $all->@*;
}

sub _transfer_report ( $self, $fields ) {
    return { $fields->%*, versions => [ $self->_versions( $fields->{versions} ) ] };
}

sub _checkout ( $self, $ref, @pairs ) {
    my $given  = options( \@pairs, qw(format cache_dir) );
    my $folder = path_text( delete $given->{cache_dir} ) // q{};
    return $self->_handle->checkout( name_text($ref), $folder, $given )->$*;
}

sub resolve ( $self, $ref ) { return $self->_version( $self->_handle->resolve( name_text($ref) ) ) }

sub load ( $self, $ref, @pairs ) {
    return $self->_handle->load( name_text($ref), opening( \@pairs, qw(select subtree dtype) ) )->unpack( {} );
}

sub open ( $self, $ref, @pairs ) {
    return MStore::Model->_new( $self->_handle->open( name_text($ref), opening( \@pairs ) ), $self->_home );
}

sub watch ( $self, $ref, @pairs ) {
    return MStore::Watch->_new( $self->_handle->watch( name_text($ref), options( \@pairs, 'interval' ) ), $self );
}

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Place - what stores, remotes and caches have in common

=head1 DESCRIPTION

For MStore's own use. L<MStore::Store> describes C<resolve>, C<load>, C<open> and C<watch>.

A subclass's C<_new_handle> makes its handle again, from the path and the settings that it gave to C<_new>.

=cut
