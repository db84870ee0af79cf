package MStore::Version;

use v5.36;

use MStore::Arguments qw(is_a name_text);
use MStore::Native    ();

use overload
    q{""}    => sub ( $self, @ ) { $self->{ref} },
    '=='     => \&_equals,
    '!='     => sub (@both) { !_equals(@both) },
    fallback => 1;

sub _equals ( $self, $other, @ ) { return is_a( $other, __PACKAGE__ ) && name_text($self) eq name_text($other) }

# $home is a remote, a cache, or a store's path.
sub _new ( $class, $fields, $home ) { return bless { $fields->%*, _store => $home }, $class }

# Reads the metadata now, for a version that may outlive its manifest. A failure shows when it is asked for.
sub _kept ($self) {
    local $@ = undef;
    $self->{metadata} = eval { $self->metadata };
    die $@ if $@ && !is_a( $@, 'MStore::Error' );
    return $self;
}

sub _identity ($self) { return { name => $self->{name}, number => $self->{number}, id => $self->{id} } }

sub ref         ($self) { return $self->{ref} }
sub name        ($self) { return $self->{name} }
sub number      ($self) { return $self->{number} }
sub id          ($self) { return $self->{id} }
sub tags        ($self) { return $self->{tags}->@* }
sub created     ($self) { return $self->{created} }
sub bytes_added ($self) { return $self->{bytes_added} }

sub metadata ($self) {
    return $self->{metadata} if $self->{metadata};
    my $home   = $self->{_store};
    my $handle = is_a( $home, 'MStore::Place' ) ? $home->_handle : MStore::Native::StoreHandle->new($home);
    return $self->{metadata} = $handle->metadata( $self->_identity );
}

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Version - one commit of a model

=head1 DESCRIPTION

A version as it stood when it was looked up. It serves wherever a ref does, and as a string it is its ref. Two
are C<==> if their refs and ids are equal.

=head1 METHODS

=head2 ref

Always C<NAME:vN>.

=head2 name

The model's name in the store.

=head2 number

Counts the name's commits from 1, and is never reused.

=head2 id

Names the content. Equal models have equal ids.

=head2 tags

A list of its tags.

=head2 created

Seconds since the epoch, with a fraction.

=head2 bytes_added

Bytes of tensors and files that the store did not hold before this commit.

=head2 metadata

A hash reference.

=cut
