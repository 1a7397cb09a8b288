# Two towers with one set of weights, and the distance between their outputs.
name: siamese

steps:
  - repeat: [left, right]
    as: side
    scope: $side
    share: {right: left}
    steps:
      - input: {name: image, shape: [null, 64]}
      - fc: {name: fc1, dim_out: 128}
      - Relu
      - fc: {name: fc2, dim_out: 16}
  - SquaredL2Distance: {in: [left/fc2, right/fc2], out: distance}

outputs: [distance]
