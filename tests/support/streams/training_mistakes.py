"""The mistakes that a training case can name."""

from pretrain.parallel.sharding import Sharding, _WholeStep
from pretrain.tables.touched_update import TouchedUpdate
from pretrain.tables.zero3.dense_update import DenseUpdate
from pretrain.train.build import ShardedModel
from tests.support.streams.mistakes import (
    pinned_buffers_are_kept_for_reuse,
    without,
    without_record,
    without_wait,
    without_work_wait,
)
from tests.support.streams.order import Thread


def update_starts_before_the_norm_is_read(patch):
    add_gradient = TouchedUpdate.add_gradient

    def add_and_start(self, rows, gradient):
        add_gradient(self, rows, gradient)
        self.start(1e-2, 1.0)
        self.wait()

    patch.setattr(TouchedUpdate, "add_gradient", add_and_start)


def the_reduced_ends_are_not_awaited(patch):
    reduce = _WholeStep.reduce
    patch.setattr(_WholeStep, "reduce", lambda self, wait: reduce(self, wait=False))


def reduced_blocks_are_not_awaited(patch):
    before_backward = Sharding.before_backward

    def as_if_more_followed(self, is_last):
        before_backward(self, is_last)
        self._root.set_is_last_backward(False)

    patch.setattr(Sharding, "before_backward", as_if_more_followed)


MISTAKES = {
    "rows_are_not_awaited": without_wait("RowExchange.fetch"),
    "rows_are_not_recorded": without_record("RowExchange.fetch", "SideStream.hand_to_main"),
    "shards_are_not_awaited": without_wait("RowExchange.request"),
    "shards_are_read_during_their_update": without(DenseUpdate, "wait", "DenseUpdate.read"),
    "gradients_are_not_awaited": without_wait("RowExchange.send_back"),
    "gradients_are_not_recorded": without_record("RowExchange.send_back", "SideStream.working_on"),
    "summed_gradients_are_not_recorded": without_record("RowExchange.send_back", "SideStream.share_with_main"),
    "norms_are_not_awaited": without_wait("RowExchange.finish"),
    "norms_are_not_recorded": without_record("RowExchange.finish"),
    "the_norm_is_read_without_waiting": without(Thread, "wait_for", "Trainer.step"),
    "reduced_blocks_are_not_awaited": reduced_blocks_are_not_awaited,
    "the_reduced_ends_are_not_awaited": the_reduced_ends_are_not_awaited,
    "gathered_blocks_are_not_awaited": without_wait("foreach_all_gather_copy_out", "Decoder.forward"),
    "blocks_are_gathered_during_the_update": without_wait("FSDPState._root_pre_forward"),
    "the_embedding_is_not_awaited": without_work_wait("Sharding.begin"),
    "the_head_is_not_awaited": without_work_wait("Sharding.forward", "_WholeStep.gather"),
    "megatrons_input_gradient_is_not_awaited": without_work_wait(
        "LinearWithGradAccumulationAndAsyncCommunication.backward"
    ),
    "gathered_chunks_are_not_awaited": without_work_wait("SequenceParallel.gather_and_multiply"),
    "gathered_tokens_are_not_awaited": without_work_wait("SequenceParallel.gather"),
    "reduced_outputs_are_not_awaited": without_work_wait("_RowProduct.forward"),
    "the_backward_pass_awaits_no_chunks": without_work_wait("_ColumnProduct.backward"),
    "update_starts_before_the_norm_is_read": update_starts_before_the_norm_is_read,
    "pinned_buffers_are_kept_for_reuse": pinned_buffers_are_kept_for_reuse,
    "saving_does_not_wait_for_the_table_thread": without(ShardedModel, "wait", "host_state"),
}
