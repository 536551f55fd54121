// Kernels that give each row of a C-contiguous matrix to one block. The block's size is a power of two.
// The includer defines T as float or double.

struct Add {
  __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {
  __device__ T operator()(T a, T b) const { return fmax(a, b); }
};

// Every thread of the block calls this, and gets the result.
template <typename Combine>
__device__ T across_block(T value, Combine combine) {
  __shared__ T partial[1024];
  partial[threadIdx.x] = value;
  __syncthreads();
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) partial[threadIdx.x] = combine(partial[threadIdx.x], partial[threadIdx.x + half]);
    __syncthreads();
  }
  value = partial[0];
  __syncthreads();  // before the next call overwrites it
  return value;
}

#define EACH_ROW(row) for (long long row = blockIdx.x; row < rows; row += gridDim.x)
#define EACH_COLUMN(column) for (long long column = threadIdx.x; column < columns; column += blockDim.x)

// fmax skips a NaN, which still reaches every result of its row through the sum.
extern "C" __global__ void softmax(const T* x, T* out, long long rows, long long columns, int logarithm) {
  EACH_ROW(row) {
    const T* in = x + row * columns;
    T largest = in[0], total = 0;
    EACH_COLUMN(n) largest = fmax(largest, in[n]);
    largest = across_block(largest, Max());
    EACH_COLUMN(n) total += exp(in[n] - largest);
    total = across_block(total, Add());
    const T offset = log(total);
    EACH_COLUMN(n) out[row * columns + n] = logarithm ? in[n] - largest - offset : exp(in[n] - largest) / total;
  }
}

// The weight and the bias are each a row, or, where the flag for it is zero, one number.
extern "C" __global__ void layer_norm(const T* x, T* out, long long rows, long long columns, T eps,
                                      int has_weights, const T* weights, T weight,
                                      int has_biases, const T* biases, T bias) {
  EACH_ROW(row) {
    const T* in = x + row * columns;
    T total = 0, squares = 0;
    EACH_COLUMN(n) total += in[n];
    const T mean = across_block(total, Add()) / columns;
    EACH_COLUMN(n) squares += (in[n] - mean) * (in[n] - mean);
    const T spread = sqrt(across_block(squares, Add()) / columns + eps);
    EACH_COLUMN(n) {
      const T scaled = (in[n] - mean) / spread * (has_weights ? weights[n] : weight);
      out[row * columns + n] = scaled + (has_biases ? biases[n] : bias);
    }
  }
}
