axes:
  operands:  # single, or halves for precision="fp16-fast", or packed 8-bit codes
    - {}
    - {half: true, needs: [float16]}
    - {dot: true, needs: [integer_dot]}
  tile:  # the results that one thread holds
    - {rows: 8, columns: 8}
    - {rows: 8, columns: 4}
    - {rows: 4, columns: 4}
    - {rows: 2, columns: 4}
    - {rows: 2, columns: 2}
