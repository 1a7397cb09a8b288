# A language model. Its 32 steps share one cell, and its head shares the embedding table.
name: recurrent
vars: {time: 32, width: 64, words: 1000}

inputs:
  tokens: {shape: [null, $time], dtype: int64}

share: {head_w: embed_w}

steps:
  - embedding:
      name: embed
      num_embeddings: $words
      dim_out: $width
      weight_init: {Gaussian: {std: 0.1}}
  - repeat: $time
    scope: step_$i
    share: {step_*: cell}
    each: {word: embed}
    carry: [h]
    collect: states
    steps:
      - rnn_cell: {name: rnn, in: word, state: h, dim_out: $width, out: h}
  - fc: {name: head, dim_out: $words, axis: -1}
  - Softmax: {axis: 2, out: next_word}

outputs: [next_word]
