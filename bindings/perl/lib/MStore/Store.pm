package MStore::Store;

use v5.36;

use Scalar::Util qw(blessed);

use MStore::Arguments qw(attachments is_a name_text opening options path_text);
use MStore::Model     ();
use MStore::Native    ();
use MStore::Version   ();
use MStore::Writer    ();

my @COMMITTING = qw(metadata files graph tags expect);

sub new ( $class, $path = undef ) {
    my $handle = MStore::Native::StoreHandle->new( defined $path ? path_text($path) : () );
    return bless { handle => $handle, path => $handle->path->$* }, $class;
}

# A new thread gets no copy of the handle.
sub _handle ($self) {
    $self->{handle} = MStore::Native::StoreHandle->new( $self->{path} ) if !blessed $self->{handle};
    return $self->{handle};
}

sub STORABLE_freeze ( $self, $ )           { return ( q{}, [ $self->{path} ] ) }
sub STORABLE_thaw   ( $self, $, $, $path ) { return $self->{path} = $path->[0] }

sub _version ( $self, $fields ) { return MStore::Version->_new( $fields, $self->{path} ) }

sub _versions ( $self, $all ) {
    return map { $self->_version($_) } $all->@*;
}

sub path ($self) { return $self->{path} }

sub save ( $self, $name, $tree, @pairs ) {
    return $self->_version( $self->_handle->save( $name, $tree, attachments( options( \@pairs, @COMMITTING ) ) ) )
        ->_kept;
}

sub writer ( $self, $name, @pairs ) {
    my $handle = $self->_handle->writer( $name, attachments( options( \@pairs, @COMMITTING ) ) );
    return MStore::Writer->_new( $handle, $self->{path} );
}

sub derive ( $self, $base, @pairs ) {
    unshift @pairs, 'name' if @pairs % 2;
    my $given   = options( \@pairs, qw(name tensors delete), @COMMITTING );
    my $tensors = delete $given->{tensors};
    return $self->_version( $self->_handle->derive( name_text($base), $tensors, attachments($given) ) )->_kept;
}

sub load ( $self, $ref, @pairs ) {
    return $self->_handle->load( name_text($ref), opening( \@pairs, 'select' ) )->unpack( {} );
}

sub open ( $self, $ref, @pairs ) {
    return MStore::Model->_new( $self->_handle->open( name_text($ref), opening( \@pairs ) ) );
}

sub import_model ( $self, $source, $name, @pairs ) {
    my ( undef, $given ) = attachments( options( \@pairs, qw(select tags expect) ) );
    return $self->_version( $self->_handle->import_model( path_text($source), $name, $given ) )->_kept;
}

sub export_model ( $self, $ref, $destination, @pairs ) {
    my $paths = $self->_handle->export_model( name_text($ref), path_text($destination), options( \@pairs, 'format' ) );
    return map { "$_" } $paths->@*;
}

sub names   ($self)               { return $self->_handle->names->@* }
sub resolve ( $self, $ref )       { return $self->_version( $self->_handle->resolve( name_text($ref) ) ) }
sub log     ( $self, $name )      { return $self->_versions( $self->_handle->log($name) ) }
sub tag     ( $self, $ref, $tag ) { return $self->_version( $self->_handle->tag( name_text($ref), $tag ) ) }

sub untag ( $self, $name, $tag ) {
    $self->_handle->untag( $name, $tag );
    return;
}

sub remove ( $self, $ref, @pairs ) {
    my $removed = $self->_handle->remove( name_text($ref), !!options( \@pairs, 'all' )->{all} );
    return map { $_->_kept } $self->_versions($removed);
}

sub prune ( $self, $name, @pairs ) {
    return map { $_->_kept } $self->_versions( $self->_handle->prune( $name, options( \@pairs, 'keep' )->{keep} ) );
}

sub gc     ( $self, @pairs )       { return $self->_handle->gc( options( \@pairs, qw(dry_run wait) ) ) }
sub verify ( $self, $ref = undef ) { return $self->_handle->verify( defined $ref ? q{} . name_text($ref) : undef ) }
sub usage  ($self)                 { return $self->_handle->usage }

sub diff ( $self, $old, $new, @pairs ) {
    return $self->_handle->diff( name_text($old), name_text($new), !!options( \@pairs, 'sizes' )->{sizes} );
}

sub copy ( $self, $refs, $destination ) {
    return $self->copy_with_report( $refs, $destination )->{versions}->@*;
}

sub copy_with_report ( $self, $refs, $destination ) {
    my $target = is_a( $destination, __PACKAGE__ )          ? $destination : __PACKAGE__->new( $destination // q{} );
    my @refs   = map { name_text($_) } ref $refs eq 'ARRAY' ? $refs->@*    : $refs;
    my $report = $self->_handle->copy( \@refs, $target->_handle );
    return { $report->%*, versions => [ $target->_versions( $report->{versions} ) ] };
}

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Store - a directory of named, versioned models that share their bytes

=head1 SYNOPSIS

    my $store = MStore::Store->new('models');
    my $first = $store->save( 'mlp', \%tree, metadata => { loss => 0.3 } );
    my $next  = $store->derive( 'mlp', tensors => { bias => zeroes( float, 10 ) } );
    say $_->ref for $store->log('mlp');

=head1 DESCRIPTION

Any number of threads and processes may use one store. Every change is atomic, and durable once it returns.

A ref is C<NAME> (the newest version), C<NAME:TAG>, C<NAME:vN>, C<NAME@ID-PREFIX> or an L<MStore::Version>. Where
an option takes an array of strings, one string will do. Reports are hash references, with the fields that they
have in Python.

=head1 METHODS

=head2 new

    my $store = MStore::Store->new($path);

Touches nothing: the first save creates the store. The default path is C<$MSTORE_DIR>, or else F<mstore> under
C<$XDG_DATA_HOME>.

=head2 path

The store's absolute path.

=head2 save

    my $version = $store->save( $name, $tree, metadata => \%values, files => \%bytes, tags => \@tags, expect => $old );

Commits a tree, writing only the chunks that the store lacks. C<expect> is the version that must still be the
newest, or 0 if the name must not exist. The option C<graph> takes an L<MStore::Graph>.

=head2 writer

    my $writer = $store->writer( $name, %options );

An L<MStore::Writer>. The options are those of L</save>.

=head2 derive

    my $version = $store->derive( $base, $name, tensors => \%by_flat_name, delete => \@flat_names, %options );

Commits C<$base> with some names replaced, added or deleted, leaving the rest unread. Without C<$name>, it keeps
the base's. The other options are those of L</save>; C<metadata> and C<files> are merged, and C<graph> replaces
the base's. Names tied to a replaced one follow it, unless they are given too.

=head2 load

    my $tree = $store->load( $ref, select => \@globs, verify => 1, mode => 'private' );

The saved tree, with ndarrays that view the store's files. The options are those of L<MStore/load_file>.

=head2 open

    my $model = $store->open( $ref, verify => 1, mode => 'private' );

An L<MStore::Model>.

=head2 import_model

    my $version = $store->import_model( $source, $name, select => \@globs, tags => \@tags, expect => $old );

Commits a file, a shard index or a folder. C<select> picks files of a folder.

=head2 export_model

    my @paths = $store->export_model( $ref, $destination, format => 'safetensors' );

Returns every path written. What the format cannot hold is an error, or a warning with an C<MStore::LossWarning>.

=head2 names

A sorted list of the models' names.

=head2 resolve

The version that a ref names now.

=head2 log

A list of a name's versions, newest first.

=head2 tag

    my $version = $store->tag( $ref, $tag );

A tag names one version; tagging again moves it.

=head2 untag

    $store->untag( $name, $tag );

Removes a tag.

=head2 remove

    my @removed = $store->remove( $ref, all => 1 );

A bare name needs C<all>. Only L</gc> frees bytes.

=head2 prune

    my @removed = $store->prune( $name, keep => 3 );

Keeps the C<keep> newest versions and every tagged one.

=head2 gc

    my $report = $store->gc( dry_run => 0, wait => 30 );

Frees what no version uses, and heals what it can. It waits C<wait> seconds for other writers. The report has
C<freed_bytes>, C<dead_bytes>, C<removed_segments>, C<repacked_segments> and C<healed_chunks>.

=head2 verify

    my $report = $store->verify($ref);

Hashes one version, or without a ref the whole store. The report has C<ok>, C<checked_bytes> and C<damaged>, an
array of hashes with C<tensor>, C<versions> and C<cause>.

=head2 diff

    my $report = $store->diff( $old, $new, sizes => 1 );

The tensors C<added>, C<removed> and C<changed>; the same three under C<values>, C<metadata> and C<files>;
C<graph_changed>; C<same> if none of those has anything; and C<identical> if the ids are equal. With C<sizes>, it
reads the changed tensors to say how far each has moved.

=head2 usage

C<logical_bytes>, C<stored_bytes>, C<dead_bytes>, C<disk_bytes>, and C<names>, an array with a hash for each name.

=head2 copy

    my @copies = $store->copy( \@refs, $other_store_or_path );

Copies versions with their ids, names and tags, sending only missing chunks. Repeating it changes nothing, and
an older version never becomes the newest.

=head2 copy_with_report

    my $report = $store->copy_with_report( \@refs, $other_store_or_path );

As C<copy>, with a hash of what this call did: C<versions>, C<moved_bytes>, C<moved_bytes_each>, C<logical_bytes>, and
C<moved_tags> as C<NAME:TAG>.

=cut
