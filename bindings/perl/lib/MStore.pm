package MStore;

use v5.36;

use Exporter  qw(import);
use PDL::Lite ();

use MStore::Arguments qw(attachments is_ndarray opening options path_text refuse);
use MStore::Cache     ();
use MStore::Checkpointer ();
use MStore::Error     ();
use MStore::Graph     ();
use MStore::MXNet     ();
use MStore::Model     ();
use MStore::Native    ();
use MStore::Ops       ();
use MStore::Remote    ();
use MStore::Store     ();
use MStore::Values    ();

MStore::Native::connect_to_pdl();

our $VERSION   = MStore::Native::library_version();    ## no critic (ProhibitComplexVersion)
our @EXPORT_OK = qw(
    save_file load_file open_file convert convert_quantized
    dtype as_dtype to_float compact zeros_like quantize dequantize progress
);

my %BITS = map { $_->@* } MStore::Native::dtype_table()->@*;
my %watching;

sub save_file ( $tree, $path, @pairs ) {
    my $given = options( \@pairs, qw(metadata files graph durable) );
    return MStore::Native::save_file( $tree, path_text($path), attachments($given) );
}

sub load_file ( $path, @pairs ) {
    return MStore::Native::load_file( path_text($path), opening( \@pairs, qw(select subtree dtype) ) )->unpack( {} );
}

sub open_file ( $path, @pairs ) {
    return MStore::Model->_new( MStore::Native::open_file( path_text($path), opening( \@pairs ) ) );
}

sub convert ( $source, $destination, @pairs ) {
    my $given = options( \@pairs, qw(format select exclude subtree) );
    my @paths = map { "$_" } MStore::Native::convert( path_text($source), path_text($destination), $given )->@*;
    return @paths;
}

sub convert_quantized ( $source, $destination, @pairs ) {
    my $given  = options( \@pairs, qw(format select exclude subtree) );
    my $report = MStore::Native::convert_quantized( path_text($source), path_text($destination), $given );
    $report->{paths} = [ map { "$_" } $report->{paths}->@* ];
    return $report;
}

sub dtype ($ndarray) {
    refuse('only an ndarray has a dtype') if !is_ndarray($ndarray);
    return MStore::Native::dtype_of($ndarray);
}

sub as_dtype ( $bits, $dtype ) {
    refuse('only an ndarray can be given a dtype') if !is_ndarray($bits);
    $dtype //= q{};
    my $width = $BITS{$dtype};
    if ( !$width || ( $dtype ne 'bool' && ( $dtype !~ /float/ || $width > 16 ) ) ) {
        refuse("'$dtype' is not one of the dtypes that PDL holds as raw bits: bool, and floats of up to 16 bits");
    }
    my $carrier = $width == 16 ? 'ushort' : 'byte';
    refuse( "the bits of $dtype must be of type $carrier, not " . $bits->type ) if $bits->type->ioname ne $carrier;
    my $view = $bits->broadcastI( -1, [] );
    $view->sethdr( { mstore_dtype => "$dtype" } );
    return $view;
}

sub to_float ( $ndarray, $dtype = undef ) {
    $ndarray = as_dtype( $ndarray, $dtype ) if defined $dtype;
    if ( dtype($ndarray) =~ /\Auint(?:8|16)\z/ ) {
        refuse(   'nothing says which floats these bits are; name their dtype, as in to_float($x, "bfloat16"), '
                . 'or use $x->float for integers' );
    }

    # A view is a tensor, even where the ndarray stands for a NumPy scalar.
    return MStore::Native::to_float( $ndarray->ndims ? $ndarray : $ndarray->broadcastI( -1, [] ) )->unpack( {} );
}

sub compact    ($tree)      { return MStore::Native::compact($tree)->unpack( {} ) }
sub zeros_like ($tree)      { return MStore::Native::zeros_like($tree)->unpack( {} ) }
sub quantize   ($ndarray)   { return MStore::Native::quantize($ndarray)->unpack( {} ) }
sub dequantize ($composite) { return MStore::Native::dequantize($composite)->unpack( {} ) }

sub progress ( $callback, $work ) {
    refuse('progress takes two code references: the callback and the work') if grep { ref ne 'CODE' } $callback, $work;
    local $watching{callback} = $callback;
    return $work->();
}

# The native module calls this during long calls.
sub _report ( $activity, $done, $total ) {
    my $callback = $watching{callback} or return;
    local $watching{callback} = undef;
    $callback->( { activity => $activity, done => $done, total => $total } );
    return;
}

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore - a memory-mapped, zero-copy model store

=head1 SYNOPSIS

    use PDL;
    use MStore;

    my $store   = MStore::Store->new('models');
    my $version = $store->save( 'mlp', { weight => random( float, 784, 128 ), step => 1 }, tags => ['best'] );

    my $tree  = $store->load('mlp:best');
    my $model = $store->open($version);
    say "$_: ", $model->get($_)->info for $model->names;

    MStore::save_file( $tree, 'mlp.mstore' );
    my $weights = MStore::load_file('model.safetensors');

=head1 DESCRIPTION

MStore reads and writes the same stores and files as mstore's Python package and C++ library. Tensors load as
L<PDL> ndarrays over a private mapping of the file. Nothing is copied until it is written to, and a write
reaches neither the file nor any other load. An ndarray, or any slice of it, keeps its mapping alive.

Dimensions are reversed: a tensor of shape (2, 3) has the dims (3, 2).

Options are C<< name => value >> pairs, and an undefined one has its default. Names, keys and strings are
characters: one that holds undecoded UTF-8 is refused, so write C<use utf8>, and decode what you read.
Paths are given and returned as Perl's own C<open> takes them. A call that fails dies with an L<MStore::Error>.

L<MStore::Store> holds versions of models, L<MStore::Model> is an open model, and L<MStore::Values> says what
a tree may hold. L<MStore::Remote> holds versions in a bucket or a folder, and L<MStore::Cache> maps them from there.
L<MStore::Checkpointer> saves a job's checkpoints in the background.
L<MStore::Graph>, L<MStore::Ops> and L<MStore::MXNet> serve models that have a graph.

=head1 FUNCTIONS

Each is exported on request.

=head2 save_file

    my $id = MStore::save_file( $tree, $path, metadata => \%values, files => \%bytes, graph => $graph, durable => 1 );

Writes a F<.mstore> file, whole or not at all, and returns its id. C<files> maps relative names to byte
strings. With C<durable>, the default, the file also survives a power cut.

=head2 load_file

    my $tree = MStore::load_file( $path, select => 'encoder/*', verify => 1, mode => 'private' );

The tree in a file, a shard index or a folder of any supported format. C<select> is a glob or an array of
globs on flat names, and prunes the tree. C<verify> hashes what is selected first. C<mode> is C<private>, or
C<copy> to read tensors into memory instead of mapping them. C<readonly> is refused, since PDL would crash on
a write.

C<subtree> gives only what has that flat name, such as C<state_dict>, and C<select> then goes by the names within
it. If nothing has that name, it gives the keys that go on from it with C</> or C<.>, less that prefix.

C<dtype>, such as C<float32>, converts the floats of 16 bits or more that have another. Those are then copies; the
other tensors, and the parts of composites, stay as they are.

=head2 open_file

    my $model = MStore::open_file( $path, verify => 0, mode => 'private' );

As L</load_file>, but gives an L<MStore::Model>.

=head2 convert

    my @paths = MStore::convert( $source, $destination, format => 'safetensors', select => '*.json' );

Writes a model in another format, and returns every path written. Without C<format>, the destination's name
decides. C<select>, C<exclude> and C<subtree> are as for L<MStore::Store/import_model>.

=head2 convert_quantized

    my $report = MStore::convert_quantized( $source, $destination );

As L</convert>, with L</quantize> applied to every matrix of 16-bit or wider floats. The report has C<paths>,
C<bytes_before>, C<bytes_after>, C<max_error>, and C<quantized>: the same figures for each matrix.

=head2 dtype

    MStore::dtype( $model->get('weight') );    # 'bfloat16'

The dtype that an ndarray is saved as, in NumPy's spelling.

PDL has no bool, and no float of 16 bits or fewer. These load as raw bits, in C<ushort> or C<byte>, with the
real dtype in the ndarray's header. Slices and other views inherit it. A C<copy> or the result of arithmetic
does not.

=head2 as_dtype

    my $tensor = MStore::as_dtype( ushort( 0x3f80, 0x4000 ), 'bfloat16' );

A view of raw bits that is saved as the given dtype.

=head2 to_float

    my $float = MStore::to_float($tensor);
    my $same  = MStore::to_float( $tensor->copy, 'bfloat16' );

A C<float> copy of an ndarray of any real dtype, raw bits included. A C<ushort> or C<byte> ndarray that has no
real dtype needs the second argument.

=head2 compact

    my $copy = MStore::compact($tree);

A copy whose tensors lie end to end in one storage for each dtype. Tied tensors stay tied.

=head2 zeros_like

    my $gradients = MStore::zeros_like($tree);

Zeros with the tree's storages, offsets, strides and ties, on pages that cost nothing until written.

=head2 quantize

    my $composite = MStore::quantize($weight);

BigDL's per-row int8: an L<MStore::Composite|MStore::Values/MStore::Composite> of kind C<rowwise_int8>, with the
parts C<values>, C<max>, C<min> and C<sum>. Rows are counted by the ndarray's last dimension.

=head2 dequantize

    my $weight = MStore::dequantize($composite);

The C<float> ndarray that a C<rowwise_int8> composite stands for.

=head2 progress

    MStore::progress( sub ($p) { say "$p->{activity} $p->{done}/$p->{total}" }, sub { $store->verify } );

Runs the second function and returns what it returns. During its long calls, the first is called about twenty
times a second with C<activity>, C<done> and C<total>, in bytes; C<total> is 0 when unknown. It must not use
the store, writer or model that the call is using, or resize the ndarrays that are being saved.

Signal handlers run at the same points. If the callback or a handler dies, the call stops, cleans up and passes
the error on.

=head1 TENSORS

    dtype                                   PDL type
    int8 int16 int32 int64                  sbyte short long longlong; indx is saved as int64
    uint8 uint16 uint32 uint64              byte ushort ulong ulonglong
    float32 float64 complex64 complex128    float double cfloat cdouble
    float16 bfloat16                        raw bits in ushort
    bool, and the 8-, 6- and 4-bit floats   raw bits in byte

Ties load as one object, and compacted or transposed tensors as views of one ndarray. PDL keeps an ndarray's views in
a list, so loading and dropping n views of one storage takes time in proportion to n squared: on two x86-64 cores,
0.1 s for 5,000, 2 s for 20,000 and 55 s for 80,000. Tensors with storages of their own are not affected.

A mapped ndarray cannot grow or change type in place. On PDL 2.081, C<get_dataref> and L<Storable> also need a C<copy>.
Some of PDL's operations copy their argument, such as C<sum> on more than one dimension; C<sumover>, C<inner> and slices
do not.

A signal handler may drop or sever an ndarray that is being saved. Until the save ends, PDL refuses to resize it or
change its type in place.

=head1 FORKS AND THREADS

A forked child can use everything but an open L<MStore::Writer> or L<MStore::Checkpointer>.
A new thread can use stores, remotes, caches and versions. It gets no copy of models, graphs, writers,
checkpointers, watches or ndarrays, and must open its own.

L<Storable> freezes stores, remotes, caches, versions, graphs and models, so they can be passed between processes. A
model is frozen as its path or location, id and options, and thawing opens the same bytes.

=cut
