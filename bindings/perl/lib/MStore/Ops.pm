package MStore::Ops;

use v5.36;

use Hash::Util::FieldHash qw(fieldhash);
use Scalar::Util          qw(blessed refaddr reftype);

use MStore::Arguments qw(options refuse);
use MStore::Error     ();
use MStore::Native    ();

# The process's registry holds tokens. The code stays here, so that a new thread has its own copy.
my %registration_of;
my $count = 0;
fieldhash my %factory_of_instance;

sub register ( $name, $factory, @pairs ) {
    my $replace = options( \@pairs, 'replace' )->{replace};
    $name //= q{};
    refuse("the factory of '$name' must be a code reference") if ( reftype($factory) // q{} ) ne 'CODE';
    my $token = join q{ }, refaddr( \%registration_of ), ++$count, $name;
    MStore::Native::register_operator( $name, $token, !!$replace );
    $registration_of{$name} = { token => $token, factory => $factory };
    return;
}

sub unregister ($name) {
    MStore::Native::unregister_operator($name);
    delete $registration_of{$name};
    return;
}

sub names () { return MStore::Native::operator_names()->@* }

# The native module calls these two.
sub _create ( $token, $attributes ) {
    my ( undef, undef, $name ) = split / /, $token, 3;
    my $known = $registration_of{$name};
    if ( !$known || $known->{token} ne $token ) {
        MStore::ConflictError->_throw("another thread registered '$name'; register it before starting threads");
    }
    my $instance = $known->{factory}->($attributes);
    for my $method (qw(list_arguments list_outputs list_auxiliary_states)) {
        refuse("the factory of '$name' gave no object with $method") if !blessed $instance || !$instance->can($method);
    }
    $factory_of_instance{$instance} = $known->{factory};
    return $instance;
}

sub _ask ( $instance, $method ) {
    my @names = $instance->$method;
    return @names == 1 && ref $names[0] eq 'ARRAY' ? $names[0] : \@names;
}

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Ops - the process's custom operators

=head1 SYNOPSIS

    package Clip {
        sub new ( $class, $attrs ) { return bless {%$attrs}, $class }
        sub list_arguments ($self)        { return 'data' }
        sub list_outputs ($self)          { return 'output', 'mask' }
        sub list_auxiliary_states ($self) { return }
    }
    MStore::Ops::register( clip => sub ($attrs) { Clip->new($attrs) } );

=head1 DESCRIPTION

Upgrading an old L<MStore::Graph> and exporting a model ask these about its Custom nodes. Inspecting or copying a
model needs none. Only L</register> and L</unregister> change them.

The names belong to the process. A thread can call the factories that it registered, or that were registered
before it started.

=head1 FUNCTIONS

=head2 register

    MStore::Ops::register( $name, $factory, replace => 1 );

The factory gets a hash reference with a node's attributes, without C<op_type>. It returns a new object with the
methods C<list_arguments>, C<list_outputs> and C<list_auxiliary_states>, each of which gives a list of names or
an array reference. If it dies, the call that needed it dies with the same error. A name that is taken needs
C<replace>.

=head2 unregister

Removes a name. Instances that exist are unaffected, and keep their factory alive.

=head2 names

A sorted list.

=cut
