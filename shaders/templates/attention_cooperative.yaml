needs: [cooperative_matrix, float16, subgroups]
axes:
  tile:  # in blocks of one cooperative matrix
    - {query_blocks: 4, key_blocks: 2, splits: 1}
    - {query_blocks: 5, key_blocks: 2, splits: 2}
    - {query_blocks: 2, key_blocks: 2, splits: 2}
    - {query_blocks: 1, key_blocks: 2, splits: 4}
    - {query_blocks: 1, key_blocks: 1, splits: 4}
    - {query_blocks: 2, key_blocks: 2, splits: 1}
    - {query_blocks: 8, key_blocks: 1, splits: 1, lean: true}
