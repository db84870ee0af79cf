package MStore::Error;

use v5.36;

use overload q{""} => sub ( $self, @ ) { "$self->{message} at $self->{file} line $self->{line}.\n" }, fallback => 1;

## no critic (Modules::ProhibitMultiplePackages)
package MStore::NotFoundError { use parent -norequire, 'MStore::Error' }

package MStore::FormatError { use parent -norequire, 'MStore::Error' }

package MStore::CorruptError { use parent -norequire, 'MStore::Error' }

package MStore::UnsupportedError { use parent -norequire, 'MStore::Error' }

package MStore::ConflictError { use parent -norequire, 'MStore::Error' }

package MStore::ArgumentError { use parent -norequire, 'MStore::Error' }

package MStore::RemoteError {
    use parent -norequire, 'MStore::Error';

    sub status ($self) { return $self->{status} }
    sub code   ($self) { return $self->{code} }
}

package MStore::OSError { use parent -norequire, 'MStore::Error' }

package MStore::MemoryError { use parent -norequire, 'MStore::Error' }

package MStore::LossWarning { use parent -norequire, 'MStore::Error' }
## use critic

sub _new ( $class, $message, %fields ) {
    my $depth = 0;
    $depth++ while caller( $depth + 1 ) && caller($depth) =~ /\AMStore(?:::|\z)/;
    my ( undef, $file, $line ) = caller $depth;
    return bless { %fields, message => $message, file => $file, line => $line }, $class;
}

sub _throw ( $class, $message ) { die $class->_new($message) }

sub message ($self) { return $self->{message} }
sub errno   ($self) { return $self->{errno} }
sub path    ($self) { return $self->{path} }

# The native module calls these two.
sub _from_native ( $kind, $message, $number, $detail ) {
    my %fields = (
        OSError     => { errno  => $number, path => $detail },
        RemoteError => { status => $number, code => $detail },
    );
    return "MStore::$kind"->_new( $message, ( $fields{$kind} // {} )->%* );
}

sub _warn ($message) {
    warn MStore::LossWarning->_new($message);
    return;
}

1;

__END__

=head1 NAME

MStore::Error - what MStore dies with

=head1 SYNOPSIS

    my $tree = eval { $store->load('mlp:best') };
    die $@ if !$tree && !( $@ isa MStore::NotFoundError );

=head1 DESCRIPTION

Every class here derives from C<MStore::Error>. As a string, an error is its message and the caller's line.

=over

=item MStore::NotFoundError

No such store, name, tag, version or tensor.

=item MStore::FormatError

A file is not in a format that mstore knows, or breaks the rules of its format.

=item MStore::CorruptError

Something that mstore wrote has been cut short, changed or lost.

=item MStore::UnsupportedError

Input that cannot be held: an unknown type, a later format version, or a size past a limit.

=item MStore::ConflictError

Another writer came first, the store is busy, or a name is ambiguous.

=item MStore::ArgumentError

A malformed name or option, or a handle used after it was closed.

=item MStore::RemoteError

The network or a remote's service failed.

=item MStore::OSError

A system call failed.

=item MStore::MemoryError

Memory ran out.

=item MStore::LossWarning

Given to C<warn>, not C<die>: an import skipped something, an export could not hold it, or a cache or a watch has
lost its remote.

=back

=head1 METHODS

=head2 message

Names the file, the cause and the way out.

=head2 errno

The error number of an C<MStore::OSError>.

=head2 path

The path of an C<MStore::OSError>.

=head2 status

The HTTP status of an C<MStore::RemoteError>; 0 if no answer came.

=head2 code

The service's own code for an C<MStore::RemoteError>, such as C<AccessDenied>; empty if it gave none.

=cut
