axes:
  exchange:
    - {shuffle: true, needs: [subgroups]}
    - {shuffle: false}
  team:  # `depth` keys for each thread are read at once; `grouped` heads share what is read
    - {size: 512, depth: 4, grouped: false}
    - {size: 256, depth: 4, grouped: false}
    - {size: 128, depth: 4, grouped: false}
    - {size: 256, depth: 4, grouped: true}
    - {size: 64, depth: 2, grouped: true}
    - {size: 256, depth: 2, grouped: false}
    - {size: 64, depth: 1, grouped: false}
