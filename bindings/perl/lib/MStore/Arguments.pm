package MStore::Arguments;

use v5.36;

use Exporter     qw(import);
use List::Util   qw(any pairs);
use Scalar::Util qw(blessed looks_like_number);
use Sub::Util    qw(subname);
use Symbol       qw(qualify_to_ref);
use overload     ();

use MStore::Error  ();
use MStore::Values ();

our @EXPORT_OK = qw(attachments is_a is_ndarray name_text name_texts opening options packed_graph path_text refuse);

my %FLAG
    = map { $_ => 1 } qw(all compress deduplicate direct dry_run durable offline remove_amp_cast repack sizes verify);
my %NUMBER = map { $_ => 1 } qw(epoch grace interval keep max_bytes older_than patience wait);

sub unimport ($) {
    my $package = caller;
    my $symbols = *{ qualify_to_ref("${package}::") }{HASH};
    for my $name ( grep { /\A[a-z]/ && $_ ne 'import' } keys $symbols->%* ) {
        my $code = $package->can($name) or next;
        delete $symbols->{$name} if subname($code) ne "${package}::$name";
    }
    return;
}

sub refuse ($message) { return MStore::ArgumentError->_throw($message) }

sub is_a ( $value, $class ) { return !!( blessed($value) && $value->isa($class) ) }

sub is_ndarray ($value) { return is_a( $value, 'PDL' ) }

sub path_text ($path) { return blessed($path) && overload::Method( $path, q{""} ) ? "$path" : $path }

sub name_text ($ref) { return is_a( $ref, 'MStore::Version' ) ? $ref->ref . q{@} . $ref->id : $ref }

sub name_texts ($refs) {
    return [ map { name_text($_) } ref $refs eq 'ARRAY' ? $refs->@* : $refs ];
}

sub _expected ($version) { return is_a( $version, 'MStore::Version' ) ? $version->_identity : $version || !!0 }

sub options ( $pairs, @known ) {
    my $choice = 'choose from ' . join ', ', @known;
    refuse("options must be name => value pairs; $choice") if $pairs->@* % 2;
    my %given;
    for my $pair ( pairs $pairs->@* ) {
        my ( $name, $value ) = ( $pair->[0] // q{}, $pair->[1] );
        refuse("there is no option '$name'; $choice") if !any { $_ eq $name } @known;
        $given{$name}
            = !defined $value                             ? undef
            : $FLAG{$name}                                ? !!$value
            : $NUMBER{$name} && looks_like_number($value) ? 0 + $value
            :                                               $value;
    }
    $given{expect} = _expected( $given{expect} ) if defined $given{expect};
    return \%given;
}

sub opening ( $pairs, @more ) {
    my $given = options( $pairs, qw(mode verify), @more );
    if ( ( $given->{mode} // q{} ) eq 'readonly' ) {
        MStore::UnsupportedError->_throw(q{PDL crashes on writing to read-only memory; use mode => 'private'});
    }
    $given->{dtype} = "$given->{dtype}" if blessed $given->{dtype};
    return $given;
}

sub packed_graph ($graph) {
    refuse('a graph must be an MStore::Graph; see its from_json') if !is_a( $graph, 'MStore::Graph' );
    return $graph->_handle->packed;
}

sub attachments ($given) {
    my %rest = $given->%*;
    if ( ref $rest{files} eq 'HASH' ) {
        my %files = $rest{files}->%*;
        $_ = MStore::Bytes->new($_) for grep { defined && !ref } values %files;
        $rest{files} = \%files;
    }
    $rest{graph} = packed_graph( $rest{graph} ) if defined $rest{graph};
    return ( delete $rest{metadata}, \%rest );
}

1;

__END__

=head1 NAME

MStore::Arguments - how MStore's modules read their arguments

=head1 DESCRIPTION

For MStore's own use. The native module checks types; this settles what Perl leaves open, such as whether 1 is
a number or a truth.

=head2 unimport

C<no MStore::Arguments> ends a module. It removes every function that the module imported, which would otherwise
serve as a method.

=head2 refuse

Dies with an C<MStore::ArgumentError>.

=head2 is_a

Whether a value is an object of a class.

=head2 is_ndarray

Whether a value is an ndarray.

=head2 path_text

A path object's string.

=head2 name_text

A version's ref and id, so that it cannot name another model in another store.

=head2 name_texts

An array of those, from one ref or an array of them.

=head2 options

A hash of the pairs, whose names must be among those known.

=head2 opening

The options of a call that opens a model.

=head2 packed_graph

A graph as the plain values that the native module takes.

=head2 attachments

The metadata, and the other options of a call that saves.

=cut
