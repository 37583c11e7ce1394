axes:
  exchange:
    - {shuffle: true, needs: [subgroups]}
    - {shuffle: false}
  # A thread's vector runs along the reduced axis, or across neighbouring results.
  across: [false, true]
  lanes: [1, 4, 16, 32, 128]  # threads that share one result
