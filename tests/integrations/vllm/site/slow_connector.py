"""A connector that loads between steps, as those over a network do. A test moves the bytes, and says when it has."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

TOKENS = 32
loading, finished = {}, set()


class NoMetadata(KVConnectorMetadata):
    pass


class SlowConnector(KVConnectorBase_V1):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_new_loader = request.request_id.startswith("loader") and request.request_id not in loading
        return TOKENS * is_new_loader, is_new_loader

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            loading[request.request_id] = blocks.get_block_ids()[0]

    def build_connector_meta(self, scheduler_output):
        return NoMetadata()

    def get_finished(self, finished_req_ids):
        return None, {finished.pop() for _ in range(len(finished))}

    def do_nothing(self, *arguments, **keywords):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = do_nothing
