package MStore::Graph;

use v5.36;
use experimental qw(builtin);

use Scalar::Util qw(blessed);

use MStore::Arguments qw(is_a options packed_graph path_text refuse);
use MStore::Native    ();

use overload '==' => \&_equals, '!=' => sub (@both) { !_equals(@both) }, fallback => 1;

sub _wrap ( $class, $handle ) { return bless { handle => $handle }, $class }

sub _handle ($self) {
    refuse('the graph belongs to the thread that made it; load it again') if !blessed $self->{handle};
    return $self->{handle};
}

# In native order, since network order would turn large integers into text.
sub STORABLE_freeze ( $self, $ ) { return Storable::freeze( $self->_handle->packed ) }

sub STORABLE_thaw ( $self, $, $frozen ) {
    return $self->{handle} = MStore::Native::graph_from_packed( Storable::thaw($frozen) );
}

sub _equals ( $self, $other, @ ) { return is_a( $other, __PACKAGE__ ) && $self->_handle->equals( $other->_handle ) }

sub _tagged ($value) {
    return [ builtin::created_as_string($value)        ? 'str'      : 'int',      $value ] if ref $value ne 'ARRAY';
    return [ builtin::created_as_string( $value->[0] ) ? 'list_str' : 'list_int', $value ];
}

sub _packed_node ($node) {
    refuse('a node must be a hash reference') if ref $node ne 'HASH';
    my %fields = options( [ $node->%* ], qw(op name attrs inputs control_deps subgraphs outputs) )->%*;
    if ( ref $fields{attrs} eq 'HASH' ) {
        my %attrs = $fields{attrs}->%*;
        $_ = "$_" for grep { builtin::created_as_number($_) } values %attrs;
        $fields{attrs} = \%attrs;
    }
    $fields{subgraphs} = [ map { packed_graph($_) } $fields{subgraphs}->@* ] if ref $fields{subgraphs} eq 'ARRAY';
    return \%fields;
}

sub new ( $class, $nodes, $heads, $attrs = {} ) {
    if ( ref $nodes ne 'ARRAY' || ref $attrs ne 'HASH' ) {
        refuse('a graph takes an array of nodes, an array of heads and a hash of attributes');
    }
    my %packed = (
        nodes => [ map { _packed_node($_) } $nodes->@* ],
        heads => $heads,
        attrs => { map { $_ => _tagged( $attrs->{$_} ) } keys $attrs->%* },
    );
    return $class->_wrap( MStore::Native::graph_from_packed( \%packed ) );
}

sub from_json ( $class, $text ) { return $class->_wrap( MStore::Native::graph_from_json($text) ) }
sub load      ( $class, $path ) { return $class->_wrap( MStore::Native::graph_from_file( path_text($path) ) ) }

sub to_json ( $self, @pairs ) { return $self->_handle->to_json( options( \@pairs, 'remove_amp_cast' ) ) }

sub save ( $self, $path, @pairs ) {
    $self->_handle->save( path_text($path), options( \@pairs, 'remove_amp_cast' ) );
    return;
}

sub nodes ($self) {
    my @nodes = $self->_handle->nodes->@*;
    while ( my ( $index, $node ) = each @nodes ) {
        $node->{subgraphs}
            = [ map { __PACKAGE__->_wrap( $self->_handle->subgraph( $index, $_ ) ) } 0 .. $node->{subgraphs} - 1 ];
    }
    return @nodes;
}

sub summary ( $self, @pairs ) { return $self->_handle->summary( options( \@pairs, 'parameters' )->{parameters} ) }

sub to_dot           ($self) { return $self->_handle->to_dot }
sub heads            ($self) { return $self->_handle->heads->@* }
sub attrs            ($self) { return $self->_handle->attrs }
sub instantiate      ($self) { return $self->_handle->instantiate }
sub without_amp_cast ($self) { return __PACKAGE__->_wrap( $self->_handle->without_amp_cast ) }

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Graph - a model's computation graph

=head1 SYNOPSIS

    my $graph = MStore::Graph->load('lenet-symbol.json');
    $store->save( 'lenet', $weights, graph => $graph );
    say $_->{op} for $store->open('lenet')->graph->nodes;

=head1 DESCRIPTION

A graph is immutable. Its nodes are numbered depth first from the heads, so equal graphs compare equal with
C<==>.

A node is a hash with C<op> (C<null> for an input or a parameter), C<name>, C<attrs>, C<inputs>, C<control_deps>,
C<subgraphs> and C<outputs>, which is a count. An input or a head is C<[ $node, $output, $version ]>, where the
version may be left out.

=head1 METHODS

=head2 new

    my $graph = MStore::Graph->new( \@nodes, \@heads, \%attrs );

Takes nodes in any order, and drops those that no head needs. Of a node, only C<op> and C<name> are required.

=head2 from_json

    my $graph = MStore::Graph->from_json($text);

Reads MXNet's symbol JSON of any version from a character string, and upgrades an old one.

=head2 load

    my $graph = MStore::Graph->load($path);

As L</from_json>, from a file.

=head2 to_json

    my $text = $graph->to_json( remove_amp_cast => 0 );

MXNet's symbol JSON. By default it leaves out mixed-precision casts.

=head2 save

    $graph->save( $path, remove_amp_cast => 0 );

Writes what L</to_json> returns, whole or not at all.

=head2 to_dot

Text for Graphviz.

=head2 nodes

A list of copies of the nodes, in which an input always comes before its users.

=head2 heads

A list of the graph's outputs.

=head2 attrs

A hash reference of integers, strings, and arrays of either.

=head2 summary

    my $summary = $graph->summary( parameters => [ $model->names ] );

A hash reference with C<nodes>, C<inputs>, C<outputs>, C<operators>, C<casts> and C<custom_operators>. Counts
include subgraphs. The inputs are the variables that are not among C<parameters>.

=head2 without_amp_cast

The graph that L</to_json> writes by default.

=head2 instantiate

A hash reference from the index of each Custom node to a new instance from L<MStore::Ops>. A subgraph gives its
own.

=cut
