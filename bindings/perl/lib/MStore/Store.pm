package MStore::Store;

use v5.36;

use parent 'MStore::History';

use Symbol ();

use MStore::Arguments qw(attachments is_a name_text name_texts options path_text refuse);
use MStore::Native    ();
use MStore::Remote    ();
use MStore::Watch     ();
use MStore::Writer    ();

my @COMMITTING = qw(metadata files graph tags expect direct);
my @PULLING    = qw(all name verify);

# Release 1 defined these here, so programs may call or wrap them by their full names.
*{ Symbol::qualify_to_ref($_) } = \&{"MStore::Place::$_"} for qw(load open resolve);
*{ Symbol::qualify_to_ref($_) } = \&{"MStore::History::$_"}
    for qw(diff export_model log names prune remove tag untag usage verify);

sub new ( $class, $path = undef ) {
    return $class->_new( MStore::Native::StoreHandle->new( defined $path ? path_text($path) : () ) );
}

sub _new_handle ($self) { return MStore::Native::StoreHandle->new( $self->{path} ) }
sub _home       ($self) { return $self->{path} }

sub _kept_versions ( $self, $all ) {
    return map { $_->_kept } $self->_versions($all);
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

sub import_model ( $self, $source, $name, @pairs ) {
    my $given = options( \@pairs, qw(select exclude subtree metadata tags expect direct) );
    return $self->_version( $self->_handle->import_model( path_text($source), $name, $given ) )->_kept;
}

sub checkout ( $self, $ref, @pairs ) { return $self->_checkout( $ref, @pairs ) }

sub gc ( $self, @pairs ) { return $self->_handle->gc( options( \@pairs, qw(dry_run wait repack) ) ) }

sub copy ( $self, $refs, $destination ) {
    return $self->copy_with_report( $refs, $destination )->{versions}->@*;
}

sub copy_with_report ( $self, $refs, $destination ) {
    if ( is_a( $destination, 'MStore::Place' ) && !is_a( $destination, __PACKAGE__ ) ) {
        refuse('copy needs a store; use push to send versions to a remote');
    }
    my $target = is_a( $destination, __PACKAGE__ ) ? $destination : __PACKAGE__->new( $destination // q{} );
    return $target->_transfer_report( $self->_handle->copy( name_texts($refs), $target->_handle ) );
}

sub push ( $self, $remote, $refs, @pairs ) {
    my $given  = options( \@pairs, qw(all base compress expect) );
    my $target = MStore::Remote->_from($remote);
    $given->{base} = name_text( $given->{base} ) || !!0 if defined $given->{base};
    return $target->_transfer_report( $self->_handle->push( $target->_handle, name_texts($refs), $given ) );
}

sub pull ( $self, $remote, $refs, @pairs ) {
    my $given  = options( \@pairs, @PULLING );
    my $source = MStore::Remote->_from($remote);
    return $self->_transfer_report( $self->_handle->pull( $source->_handle, name_texts($refs), $given ) );
}

sub follow ( $self, $remote, $ref, @pairs ) {
    my $given   = options( \@pairs, @PULLING, qw(interval on_pull) );
    my $source  = MStore::Remote->_from($remote);
    my $on_pull = delete $given->{on_pull};
    refuse(q{'on_pull' must be a code reference}) if defined $on_pull && ref $on_pull ne 'CODE';
    return MStore::Watch->_new( $self->_handle->follow( $source->_handle, name_text($ref), $given ), $self, $on_pull );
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

A ref is C<NAME> (the newest version), C<NAME:TAG>, C<NAME:vN>, C<NAME@ID-PREFIX>, C<NAME@sha256:SEAL> or an
L<MStore::Version>. Where an option takes an array of strings, one string will do. Reports are hash references, with
the fields that they have in Python.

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
C<direct> keeps the chunks out of the page cache, so their first load is cold.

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

Commits a file, a shard index, a folder or C<hf://ORG/MODEL[@REVISION]>. C<select> picks files of the last two,
and C<exclude> leaves files or subfolders out. C<subtree> takes only that part, as for L<MStore/load_file>; a subfolder's
keeps that folder's files. C<metadata> is set on top of the source's own. C<direct> is as for L</save>.

=head2 export_model

    my @paths = $store->export_model( $ref, $destination, format => 'safetensors', subtree => 'state_dict' );

Returns every path written. What the format cannot hold is an error, or a warning with an C<MStore::LossWarning>.

=head2 checkout

    my $path = $store->checkout( $ref, format => 'gguf', cache_dir => $folder );

The path of a read-only export, for tools that want one. It costs a copy, made once for each id and format, which L</gc>
removes with its version. The default is a folder, unless the model came from one GGUF or ONNX file. C<cache_dir> keeps
it in a folder of yours instead, where L</gc> and L</usage> do not look.

=head2 names

A sorted list of the models' names.

=head2 resolve

The version that a ref names now.

=head2 log

A list of a name's versions, newest first.

=head2 seal

    my $pinned = 'mlp@' . $store->seal('mlp:best');

C<sha256:HEX>, over the model and every byte of it. It is the same in every store and remote, and C<NAME@sha256:HEX>
names no other content.

=head2 watch

    my $watch = $store->watch( $ref, interval => 2 );

An L<MStore::Watch>, which looks every C<interval> seconds.

=head2 tag

    my $version = $store->tag( $ref, $tag, expect => $holder );

A tag names one version; tagging again moves it. C<expect> is the version that must hold the tag now, or 0 if none may.

=head2 promote

    my $version = $store->promote( $ref, $tag, keep => 3, expect => $holder );

As L</tag>, and in the same commit gives the tag's C<keep> former holders the tags C<TAG~1>, C<TAG~2> and so on.

=head2 rollback

    my $version = $store->rollback( $name, $tag );

Undoes the last L</promote>, and returns the version that holds the tag again.

=head2 untag

    $store->untag( $name, $tag );

Removes a tag.

=head2 remove

    my @removed = $store->remove( $ref, all => 1 );

A bare name needs C<all>. Only L</gc> frees bytes.

=head2 prune

    my @removed = $store->prune( $name, keep => 3, older_than => 86400, dry_run => 0 );

Keeps the C<keep> newest versions and every tagged one. C<older_than>, in seconds, spares younger versions too.
C<dry_run> only says what would go.

=head2 gc

    my $report = $store->gc( dry_run => 0, wait => 30, repack => 1 );

Frees what no version uses, and heals what it can. It waits C<wait> seconds for other writers. The report has
C<freed_bytes>, C<dead_bytes>, C<removed_segments>, C<repacked_segments> and C<healed_chunks>. Without C<repack> it
copies no chunk, and frees only segments that are wholly dead.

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

C<logical_bytes>, C<stored_bytes>, C<dead_bytes>, C<disk_bytes>, its part C<checkout_bytes>, and C<names>, an array
with a hash for each name.

=head2 copy

    my @copies = $store->copy( \@refs, $other_store_or_path );

Copies versions with their ids, names and tags, sending only missing chunks. Repeating it changes nothing, and
an older version never becomes the newest.

=head2 copy_with_report

    my $report = $store->copy_with_report( \@refs, $other_store_or_path );

As C<copy>, with a hash of what this call did: C<versions>, C<moved_bytes>, C<moved_bytes_each>, C<logical_bytes>, and
C<moved_tags> as C<NAME:TAG>.

=head2 push

    my $report = $store->push( $remote_or_location, \@refs, all => 0, base => $ref, compress => 1, expect => $old );

Sends versions to an L<MStore::Remote>, and only the chunks that it lacks. Repeated after an interruption, it goes on
from where it was. It moves only a tag that a ref names; C<all> sends every version and tag of each name.

C<base> is the model in the remote to code deltas against. Without it one is found, and 0 takes none.
C<< compress => 0 >> sends chunks raw. C<expect>, for one ref, must hold its tag in the remote, or be the newest there
if the ref names no tag; 0 means that there must be none.

The report is that of L</copy_with_report>, with the versions as the remote numbers them. It also has C<requests>;
C<raw_bytes>, what C<moved_bytes> would have been with no coding; and C<bases>, a ref or an empty string for each version.

=head2 pull

    my $report = $store->pull( $remote_or_location, \@refs, all => 0, name => $local_name, verify => 0 );

As L</push>, the other way. Versions keep the remote's numbers, and appear whole or not at all. If another model holds
a number here, it dies with an C<MStore::ConflictError>; C<name> pulls under another name. C<verify> hashes the chunks
that the store has already, and fetches those that are damaged.

=head2 follow

    my $watch = $store->follow( $remote_or_location, $ref, interval => 2, on_pull => sub ($report) { ... } );

An L<MStore::Watch> of a remote's ref, which pulls each version before it gives it. It also takes the options of
L</pull>.

=cut
