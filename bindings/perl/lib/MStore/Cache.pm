package MStore::Cache;

use v5.36;

use parent 'MStore::Place';

use MStore::Arguments qw(options path_text);
use MStore::Native    ();
use MStore::Remote    ();

sub new ( $class, $remote, @pairs ) {
    unshift @pairs, 'path' if @pairs % 2;
    my $given  = options( \@pairs, qw(path max_bytes offline) );
    my $source = MStore::Remote->_from($remote);
    my $path   = path_text( delete $given->{path} ) // q{};
    my $handle = MStore::Native::CacheHandle->new( $source->_handle, $path, $given );
    return $class->_new( $handle, $source, $given->@{qw(max_bytes offline)} );
}

sub _new_handle ($self) {
    my $given = options( [ map { $_ => $self->$_ } qw(max_bytes offline) ], qw(max_bytes offline) );
    return MStore::Native::CacheHandle->new( $self->remote->_handle, $self->{path}, $given );
}

sub path      ($self) { return $self->{path} }
sub remote    ($self) { return $self->{settings}[0] }
sub max_bytes ($self) { return $self->{settings}[1] }
sub offline   ($self) { return !!$self->{settings}[2] }

sub checkout ( $self, $ref, @pairs ) { return $self->_checkout( $ref, @pairs ) }

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Cache - mapped models from a remote

=head1 SYNOPSIS

    my $cache = MStore::Cache->new( 's3://bucket/models', max_bytes => 50 << 30 );
    my $tree  = $cache->load('mlp:live');

=head1 DESCRIPTION

A store that fills itself from an L<MStore::Remote>, once however many threads and processes ask. It evicts the
versions that have gone unused the longest, without harming their readers.

A cached version that is named by its number, id or seal needs no network. For any other ref, a remote that cannot be
reached gives the last known version, with a warning.

=head1 METHODS

C<resolve>, C<load>, C<open> and C<watch> are as in L<MStore::Store>. All but C<resolve> fetch the whole model first,
if they must.

=head2 new

    my $cache = MStore::Cache->new( $remote_or_location, $path, max_bytes => $cap, offline => 0 );

Touches nothing. Without C<$path>, the folder is one for this remote under C<$MSTORE_CACHE>, or else under F<mstore> in
C<$XDG_CACHE_HOME>.

=head2 checkout

As L<MStore::Store/checkout>. The copy counts towards the cap, and is evicted with its version.

=head2 remote

The L<MStore::Remote>.

=head2 path

The cache's absolute path.

=head2 max_bytes

The cap on the bytes of its chunks and checkouts. A larger model is refused. Without a cap, nothing is evicted until
the disk is nearly full.

=head2 offline

Whether it never asks the remote.

=cut
