package MStore::Checkpointer;

use v5.36;

use Scalar::Util qw(blessed refaddr weaken);

use MStore::Arguments qw(attachments is_a options refuse);
use MStore::Native    ();
use MStore::Remote    ();
use MStore::Save      ();

my %unclosed;
my $failed_process = 0;

sub new ( $class, $store, $name, @pairs ) {
    refuse('a checkpointer needs an MStore::Store') if !is_a( $store, 'MStore::Store' );
    my $given    = options( \@pairs, qw(keep remote patience direct) );
    my $location = delete $given->{remote};
    my $remote   = defined $location ? MStore::Remote->_from($location) : undef;
    my $handle = MStore::Native::CheckpointerHandle->new( $store->_handle, $name, $remote && $remote->_handle, $given );
    my $self   = bless { handle => $handle, store => $store }, $class;
    weaken( $unclosed{ refaddr $self } = $self );
    return $self;
}

sub _handle ($self) {
    refuse('the checkpointer belongs to the thread that made it') if !blessed $self->{handle};
    return $self->{handle};
}

sub STORABLE_freeze ( $, $ ) { return refuse('a checkpointer cannot be frozen or cloned') }

sub save ( $self, $tree, @pairs ) {
    my $handle = $self->_handle->begin_save( $tree, attachments( options( \@pairs, qw(metadata files graph tags) ) ) );
    return MStore::Save->_new( $handle, $self->{store} );
}

sub wait ($self) { return !!$self->_handle->wait_for_all }

sub latest ($self) {
    my $fields = $self->_handle->latest;
    return $fields && $self->{store}->_version($fields)->_kept;
}

sub close ($self) {
    $self->_handle->close;
    return;
}

# Nobody can catch a failure here.
sub _close_unattended ($self) {
    delete $unclosed{ refaddr $self };
    local ( $@, $!, $? ) = ( undef, 0, 0 );
    return if !blessed $self->{handle} || eval { $self->close; 1 };
    $failed_process = $$;
    warn "mstore: a checkpoint failed: $@\n";
    return;
}

sub DESTROY ($self) { return ${^GLOBAL_PHASE} eq 'DESTRUCT' ? undef : $self->_close_unattended }

END {
    $_->_close_unattended for grep {defined} @{ [ values %unclosed ] };
    $? ||= 1 if $failed_process == $$;    ## no critic (RequireLocalizedPunctuationVars)
}

no MStore::Arguments;

1;

__END__

=head1 NAME

MStore::Checkpointer - saves a job's checkpoints in the background

=head1 SYNOPSIS

    my $saver = MStore::Checkpointer->new( $store, 'run', keep => 3, remote => 's3://bucket/runs' );
    my $last  = $saver->latest;
    my $state = $last ? $store->load($last) : initial_state();
    for my $step ( 1 + ( $last ? $last->metadata->{step} : 0 ) .. 100 ) {
        train($state);
        $saver->save( $state, metadata => { step => $step } );
    }
    $saver->close;

=head1 DESCRIPTION

L</save> copies the tree into a buffer that is kept for the next time. Hashing, writing, pushing, pruning and gc follow
on other threads. The next call dies with what failed there, and does nothing else. If it is dropped, or the script
ends, it is closed; a failure is then a warning, and makes the exit status 1.

The name is this job's alone: a second job gets an C<MStore::ConflictError>. A forked child or a new thread cannot use it.

=head1 METHODS

=head2 new

C<keep> prunes the store to that many versions and the tagged ones. C<remote> gets every version before that can be
pruned, and is never pruned itself. An outage gives a warning, and only delays the push; a wrong bucket or key dies
here. C<direct> is as for L<MStore::Store/save>.

=head2 save

Waits for the previous commit, and returns an L<MStore::Save> once the tree may change again. It takes C<metadata>,
C<files>, C<graph> and C<tags>, and the version has the id that L<MStore::Store/save> would give.

=head2 wait

Waits until all is committed, pushed, pruned and collected. In an outage it tries once more, and is false if a version is
left unpushed.

=head2 latest

The L<MStore::Version> to resume from, or undef. The remote's is pulled if it is newer. In an outage it gives the
store's with a warning, or dies if that has none.

=head2 close

As L</wait>, but dies if an outage outlasts the C<patience> given to L</new>, which is 30 seconds by default. Frees the
buffer and the name.

=cut
