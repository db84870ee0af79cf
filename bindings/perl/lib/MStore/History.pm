package MStore::History;

use v5.36;

use parent 'MStore::Place';

use MStore::Arguments qw(name_text options path_text);

# For versions that may be asked for their metadata after they have gone.
sub _kept_versions ( $self, $all ) { return $self->_versions($all) }

sub export_model ( $self, $ref, $destination, @pairs ) {
    my $given = options( \@pairs, qw(format subtree) );
    my $paths = $self->_handle->export_model( name_text($ref), path_text($destination), $given );
    return map { "$_" } $paths->@*;
}

sub names ($self)          { return $self->_handle->names->@* }
sub log   ( $self, $name ) { return $self->_versions( $self->_handle->log($name) ) }
sub seal  ( $self, $ref )  { return $self->_handle->seal( name_text($ref) ) }

sub tag ( $self, $ref, $tag, @pairs ) {
    return $self->_version( $self->_handle->tag( name_text($ref), $tag, options( \@pairs, 'expect' ) ) );
}

sub untag ( $self, $name, $tag ) {
    $self->_handle->untag( $name, $tag );
    return;
}

sub promote ( $self, $ref, $tag, @pairs ) {
    return $self->_version( $self->_handle->promote( name_text($ref), $tag, options( \@pairs, qw(keep expect) ) ) );
}

sub rollback ( $self, $name, $tag ) { return $self->_version( $self->_handle->rollback( $name, $tag ) ) }

sub remove ( $self, $ref, @pairs ) {
    return $self->_kept_versions( $self->_handle->remove( name_text($ref), !!options( \@pairs, 'all' )->{all} ) );
}

sub prune ( $self, $name, @pairs ) {
    return $self->_kept_versions( $self->_handle->prune( $name, options( \@pairs, qw(keep older_than dry_run) ) ) );
}

sub verify ( $self, $ref = undef ) { return $self->_handle->verify( defined $ref ? q{} . name_text($ref) : undef ) }
sub usage  ($self)                 { return $self->_handle->usage }

sub diff ( $self, $old, $new, @pairs ) {
    return $self->_handle->diff( name_text($old), name_text($new), !!options( \@pairs, 'sizes' )->{sizes} );
}

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::History - what stores and remotes have in common

=head1 DESCRIPTION

For MStore's own use. L<MStore::Store> describes its methods.

=cut
