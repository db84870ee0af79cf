package MStore::MXNet;

use v5.36;

use MStore::Arguments qw(is_a options path_text refuse);
use MStore::Native    ();

sub export ( $model, $prefix, @pairs ) {
    refuse('export takes a model from open or open_file') if !is_a( $model, 'MStore::Model' );
    unshift @pairs, 'epoch' if @pairs % 2;
    my $given = options( \@pairs, qw(epoch symbol_path params_path remove_amp_cast deduplicate) );
    for my $name ( grep { defined $given->{$_} } qw(symbol_path params_path) ) {
        $given->{$name} = MStore::Native::path_bytes( path_text( $given->{$name} ) );
    }
    my ( $symbol, $params ) = MStore::Native::mxnet_export( $model->_handle, path_text($prefix), $given )->@*;
    return ( defined $symbol ? "$symbol" : undef, "$params" );
}

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::MXNet - writes MXNet's checkpoints

=head1 DESCRIPTION

L<MStore/open_file> and L<MStore::Store/import_model> read them.

=head1 FUNCTIONS

=head2 export

    my ( $symbol_path, $params_path ) = MStore::MXNet::export( $model, $prefix, epoch => 3 );

Writes F<PREFIX-symbol.json> and F<PREFIX-0003.params> for an L<MStore::Model>, each whole or not at all, and
returns both paths. The first is undefined if the model has no graph.

The epoch is 0 by default, and may also be the third argument. C<symbol_path> and C<params_path> choose other
names. C<< remove_amp_cast => 0 >> keeps mixed-precision casts. C<deduplicate> writes a tied tensor once, under its
last name, as Gluon does.

=cut
