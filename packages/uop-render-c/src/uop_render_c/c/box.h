/* Copy an array of `shape` into the corner of one of `capacity`, or with `back`, out of it. */
static void copy_box(char *padded, char *dense, bool back, int64_t itemsize, int rank,
                     const int64_t *shape, const int64_t *capacity) {
  int64_t dense_row = itemsize, padded_row = itemsize;
  bool rows_are_whole = true;
  for (int k = 1; k < rank; k++) {
    dense_row *= shape[k], padded_row *= capacity[k];
    rows_are_whole = rows_are_whole && shape[k] == capacity[k];
  }
  if (!shape[0] || !dense_row) return;
  if (rows_are_whole)
    memcpy(back ? dense : padded, back ? padded : dense, (size_t)(shape[0] * dense_row));
  else
    for (int64_t i = 0; i < shape[0]; i++)
      copy_box(padded + i * padded_row, dense + i * dense_row, back, itemsize, rank - 1, shape + 1,
               capacity + 1);
}
