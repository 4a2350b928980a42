"""A store in this process's memory. It keeps whole blocks of every layer group, under their tokens and salt.

A test reaches into `shelf` to damage what is kept, and to choose how it is loaded.
"""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


@dataclass
class Shelf:
    blocks: dict = field(default_factory=dict)  # by (group, salt, tokens): each layer's bytes, by its name
    loads_by_layer: bool = True  # unless it is asynchronous. A replayed CUDA graph asks for no layer
    is_async: bool = True  # else each layer is loaded as the forward comes to it
    fails_from: int | None = None  # a block of each load. The connector says that the rest have failed
    saves_every_state: bool = False  # also where no step ended, so that the block table has only the null block


shelf = Shelf()


@dataclass
class Moves(KVConnectorMetadata):
    loads: list = field(default_factory=list)  # of (key, block)
    saves: list = field(default_factory=list)
    loading: set = field(default_factory=set)


class ShelfConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config=vllm_config, role=role, kv_cache_config=kv_cache_config)
        self._size = vllm_config.cache_config.block_size
        groups = kv_cache_config.kv_cache_groups
        self._layers = [list(group.layer_names) for group in groups]
        self._is_state = [names[0].endswith("conv") for names in self._layers]
        self._next, self._requests, self._hits, self._tables = Moves(), {}, {}, {}
        self._done, self._failed = set(), set()

    # In the scheduler

    def _key(self, request, group, end):
        return group, request.cache_salt, tuple(request.all_token_ids[:end])

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if request.request_id in self._hits:  # its load has failed
            return 0, False
        for end in range((request.num_tokens - 1) // self._size * self._size, num_computed_tokens, -self._size):
            ends = range(num_computed_tokens + self._size, end + 1, self._size)
            keys = [
                self._key(request, group, each)
                for group, is_state in enumerate(self._is_state)
                for each in ([end] if is_state else ends)
            ]
            if all(key in shelf.blocks for key in keys):
                self._requests[request.request_id] = request, keys
                return end - num_computed_tokens, shelf.is_async
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        name, table = request.request_id, blocks.get_block_ids()
        if num_external_tokens:
            keys = self._hits[name] = self._requests[name][1]
            self._next.loads += [(key, table[key[0]][len(key[2]) // self._size - 1]) for key in keys]
            self._next.loading |= {name} if shelf.is_async else set()
        self._requests[name], self._tables[name] = (request, None), [list(each) for each in table]

    def build_connector_meta(self, scheduler_output):
        moves, self._next = self._next, Moves()
        continuing = scheduler_output.scheduled_cached_reqs
        for name, new in zip(continuing.req_ids, continuing.new_block_ids, strict=True):
            for own, added in zip(self._tables[name], new or (), strict=False):
                own += added
        for name, count in scheduler_output.num_scheduled_tokens.items():
            request, _ = self._requests[name]
            last = request.num_computed_tokens + count
            first_end = (request.num_computed_tokens // self._size + 1) * self._size
            for end in range(first_end, min(last, request.num_prompt_tokens) + 1, self._size):
                for group, is_state in enumerate(self._is_state):
                    if not is_state or end == last or shelf.saves_every_state:
                        moves.saves.append(
                            (self._key(request, group, end), self._tables[name][group][end // self._size - 1])
                        )
        return moves

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    # In the worker

    def register_kv_caches(self, kv_caches):
        self._caches = kv_caches

    def start_load_kv(self, forward_context, **kwargs):
        moves = self._get_connector_metadata()
        if shelf.fails_from is not None:
            self._failed |= {block for _, block in moves.loads[shelf.fails_from :]}
            del moves.loads[shelf.fails_from :]
        if moves.loading or not shelf.loads_by_layer:
            for name in self._caches:
                self._load(name)
            moves.loads.clear()
        self._done |= moves.loading

    def _load(self, layer_name):
        for key, block in self._get_connector_metadata().loads:
            if layer_name in shelf.blocks[key]:
                self._caches[layer_name][block] = shelf.blocks[key][layer_name]

    def wait_for_layer_load(self, layer_name):
        if not self._get_connector_metadata().loading:
            self._load(layer_name)

    def save_kv_layer(self, *args, **kwargs):
        pass

    def wait_for_save(self):
        for key, block in self._get_connector_metadata().saves if not self._failed else ():
            shelf.blocks.setdefault(key, {name: self._caches[name][block].clone() for name in self._layers[key[0]]})

    def get_finished(self, finished_req_ids):
        done, self._done = self._done, set()
        return None, done

    def get_block_ids_with_load_errors(self):
        failed, self._failed = self._failed, set()
        return failed
