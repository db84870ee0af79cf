package MStore::Values;

use v5.36;

use MStore::Error ();

## no critic (Modules::ProhibitMultiplePackages)
package MStore::Bytes {
    use overload q{""} => sub ( $self, @ ) { $self->$* }, fallback => 1;

    sub new ( $class, $bytes ) { return bless \$bytes, $class }
}

package MStore::DType {
    use overload q{""} => sub ( $self, @ ) { $self->{name} }, fallback => 1;

    sub new ( $class, $name ) { return bless { name => "$name" }, $class }
}

package MStore::Composite {

    sub new ( $class, $kind, $parts, $attrs = {} ) {
        if ( !defined $kind || ref $parts ne 'HASH' || ref $attrs ne 'HASH' ) {
            MStore::ArgumentError->_throw('a composite takes a kind, a hash of ndarrays and a hash of plain values');
        }
        return bless { kind => "$kind", parts => $parts, attrs => $attrs }, $class;
    }

    sub kind  ($self) { return $self->{kind} }
    sub parts ($self) { return $self->{parts} }
    sub attrs ($self) { return $self->{attrs} }
}

package MStore::Record {
    use overload '@{}' => sub ( $self, @ ) { $self->{items} }, fallback => 1;

    sub new ( $class, $type, %parts ) {
        my %record  = ( args => [], state => undef, items => [], pairs => [], form => 'object' );
        my @unknown = grep { !exists $record{$_} } sort keys %parts;
        if ( !defined $type || @unknown ) {
            MStore::ArgumentError->_throw('a record takes a type, and any of args, state, items, pairs and form');
        }
        return bless { %record, %parts, type => "$type" }, $class;
    }

    sub type  ($self) { return $self->{type} }
    sub args  ($self) { return $self->{args} }
    sub state ($self) { return $self->{state} }    ## no critic (Subroutines::ProhibitBuiltinHomonyms)
    sub items ($self) { return $self->{items} }
    sub pairs ($self) { return $self->{pairs} }
    sub form  ($self) { return $self->{form} }
}
## use critic

# The native module calls the rest. Big integers cross in little-endian two's complement.

sub _fetched ($value) { return $value }

sub _untied ($container) { return ref $container eq 'HASH' ? { $container->%* } : [ $container->@* ] }

sub _integer_from ($bytes) {
    return unpack 'Q<', $bytes if length $bytes == 9 && $bytes =~ /\0\z/;
    require Math::BigInt;
    my $negative = ord( substr $bytes, -1 ) >= 128;
    my $integer  = Math::BigInt->from_hex( unpack 'H*', scalar reverse( $negative ? ~.$bytes : $bytes ) );
    return $negative ? -$integer - 1 : $integer;
}

sub _lower_integer ($integer) {
    return                    if !$integer->is_int;
    return 0 + $integer->bstr if $integer >= '-9223372036854775808' && $integer <= '9223372036854775807';
    my $hex     = $integer->copy->babs->to_hex;
    my $length  = 1 + int( ( 4 * ( length($hex) - 1 ) + length sprintf '%b', hex substr $hex, 0, 1 ) / 8 );
    my $digits  = $integer->is_neg ? ( -$integer - 1 )->to_hex : $hex;
    my $encoded = reverse pack 'H*', '0' x ( 2 * $length - length $digits ) . $digits;
    return $integer->is_neg ? ~.$encoded : $encoded;
}

1;

__END__

=head1 NAME

MStore::Values - what a tree may hold

=head1 DESCRIPTION

A tree is hashes and arrays, nested up to 200 deep, with these leaves:

    Perl                          Python
    ndarray                       array or tensor
    undef                         None
    !!1, !!0, JSON::PP::Boolean   bool
    integer, Math::BigInt         int
    floating-point number         float
    string                        str
    MStore::Bytes                 bytes
    MStore::DType                 dtype
    MStore::Composite             Composite
    MStore::Record                a set, path, dataclass or other object

Anything else is refused, with its path. So are ndarrays of long doubles, null ones, and those with the bad
flag. A scalar is saved as what it was made as, except that a whole float that Perl has also used as an integer
is saved as an integer.

A hash is saved in sorted key order. One that was loaded remembers its order and which keys were integers, with
new keys sorted after the others. Loaded values also remember being tuples, torch tensors or NumPy scalars (which
load as ndarrays of no dimensions). So a load followed by a save keeps the id. A dict with both the keys C<1> and
C<"1"> is refused on load.

One ndarray under two names is saved once, and loads as one object. Views of one ndarray keep sharing it.

=head1 CLASSES

=head2 MStore::Bytes

    my $bytes = MStore::Bytes->new("\x89PNG");

A byte string, where a plain string is text. As a string, it is its bytes.

=head2 MStore::DType

    my $dtype = MStore::DType->new('float16');

A dtype as a value. As a string, it is its name.

=head2 MStore::Composite

    my $sparse = MStore::Composite->new( $kind, { values => $values, indices => $indices }, { rows => 10 } );

One logical tensor held as several. Its methods C<kind>, C<parts> and C<attrs> give the three arguments back.

=head2 MStore::Record

    my $path = MStore::Record->new( 'pathlib.PosixPath', args => ['/data'], form => 'call' );
    my $args = MStore::Record->new( 'argparse.Namespace', state => { lr => 0.1 } );

A Python object as inert data. Its methods are C<type> and the five optional parts: C<args>, an array; C<state>,
most often a hash of attributes; C<items>, an array of what a set or another sequence holds, which is also the
record as an array; C<pairs>, an array of C<[ $key, $value ]> for what a mapping holds; and C<form>, one of
C<object>, C<call>, C<name> and C<module>. F<schema/conventions.md> lists the types that Python makes again.

A C<Counter>, a C<defaultdict> and a dict with keys such as floats or tuples load as hashes, with such keys as
text, and remember what they were.

=cut
