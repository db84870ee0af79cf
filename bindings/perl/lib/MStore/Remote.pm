package MStore::Remote;

use v5.36;

use parent 'MStore::History';

use MStore::Arguments qw(is_a options path_text refuse);
use MStore::Native    ();

sub new ( $class, $location ) {
    return bless { $location->%* }, $class if is_a( $location, __PACKAGE__ );
    my $given = path_text($location);
    refuse(q{a remote is an MStore::Remote, a URL or a folder's path}) if !defined $given || ref $given;
    my $self = $class->_new( MStore::Native::RemoteHandle->new($given) );

    # A new thread needs a URL's password and query, which the location lacks. They are never frozen.
    $self->{url} = $given if $self->{path} =~ /\Ahttp/;
    return $self;
}

sub _from       ( $class, $remote ) { return is_a( $remote, __PACKAGE__ ) ? $remote : $class->new($remote) }
sub _new_handle ($self)             { return MStore::Native::RemoteHandle->new( $self->{url} // $self->{path} ) }

sub location ($self)           { return $self->{path} }
sub gc       ( $self, @pairs ) { return $self->_handle->gc( options( \@pairs, qw(dry_run grace repack) ) ) }

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Remote - models in a bucket or a folder

=head1 SYNOPSIS

    my $remote = MStore::Remote->new('s3://bucket/models');
    $store->push( $remote, 'mlp:best' );
    say $_->ref for $remote->log('mlp');
    my $head = $remote->load( 'mlp:best', select => 'head/*' );

=head1 DESCRIPTION

Stores L<push|MStore::Store/push> to a remote and L<pull|MStore::Store/pull> from it. It needs no server of its own,
and any number of threads, processes and hosts may use one. A location serves wherever a remote does. A failure of
the network or the service is an C<MStore::RemoteError>.

=head1 METHODS

C<names>, C<resolve>, C<log>, C<seal>, C<watch>, C<diff>, C<export_model>, C<verify>, C<tag>, C<untag>, C<promote>,
C<rollback>, C<remove> and C<prune> are as in L<MStore::Store>. A version that has been removed has no metadata.

=head2 new

    my $remote = MStore::Remote->new($location);

C<s3://BUCKET/PREFIX>, a folder, or, to read only, an C<http://> or C<https://> address that serves either. Touches
nothing: the first push creates the remote. Settings come from the usual C<AWS_*> variables and files.

=head2 location

A folder's is absolute. It holds no secret, not even a URL's password or query, and is all that L<Storable> freezes.

=head2 load

As L<MStore::Store/load>. It fetches into memory, and only the chunks of what is selected.

=head2 open

An L<MStore::Model> that fetches each tensor, or range of L<rows|MStore::Model/rows>, when it is first used.

=head2 gc

    my $report = $remote->gc( dry_run => 0, grace => 86400, repack => 1 );

Deletes what no version has needed for C<grace> seconds. It takes no lock. The grace only spares slow pushes and pulls
a retry, so 0 is safe. The report is that of L<MStore::Store/gc>, and counts packs as segments.

=head2 usage

As L<MStore::Store/usage>, with chunks counted as they are coded. C<raw_bytes> is what the versions' distinct chunks
would take in a store, and C<coded_bytes> what they take here, with the bases that they need.

=cut
