/* SOAP: AdamW in the eigenbasis of Shampoo's preconditioner. It follows algorithms 3 and 4 of Vyas et al., "SOAP:
 * Improving and Stabilizing Shampoo using Adam" (2024). The first step moves no weight, and only finds the bases. */
#include <drawbar/abi/optimizer.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LR, BETAS, EPS, WEIGHT_DECAY, FREQUENCY, MAX_DIMENSION };
static const drawbar_option* const options[] = {
    DRAWBAR_OPTION("lr", NUMBER, "0.003", "[0, inf)", "learning rate"),
    DRAWBAR_OPTION("betas", PAIR, "[0.95, 0.95]", "[0, 1)",
                   "decay rates of the first moment, and of the second moment and the preconditioner"),
    DRAWBAR_OPTION("eps", NUMBER, "1e-8", "(0, inf)", "added to the denominator"),
    DRAWBAR_OPTION("weight_decay", NUMBER, "0.01", "[0, inf)", "strength of the decoupled weight decay"),
    DRAWBAR_OPTION("precondition_frequency", INTEGER, "10", "[1, inf)", "steps between updates of the eigenbases"),
    DRAWBAR_OPTION("max_precond_dim", INTEGER, "10000", "[0, inf)", "a side of a matrix that is longer is not rotated"),
    NULL,
};

/* The first moment is kept in the weights' own basis, and the second in the eigenbasis. Each side of a matrix has the
 * running mean of the gradient's Gram matrix, which the paper calls L or R, and that one's eigenvectors. */
enum { LEFT, RIGHT, SIDES };
enum { FIRST_MOMENT = 0, SECOND_MOMENT = 1, GRAMS = 2, BASES = GRAMS + SIDES };
static const drawbar_slot* const slots[] = {
    DRAWBAR_SLOT("exp_avg", PER_ELEMENT),
    DRAWBAR_SLOT("exp_avg_sq", PER_ELEMENT),
    DRAWBAR_SLOT("left_gram", PER_PARAMETER),
    DRAWBAR_SLOT("right_gram", PER_PARAMETER),
    DRAWBAR_SLOT("left_basis", PER_PARAMETER),
    DRAWBAR_SLOT("right_basis", PER_PARAMETER),
    NULL,
};

/* One matrix of a tile. A tile that is not rotated at all counts as a single row. */
typedef struct {
  const drawbar_host* host;
  const drawbar_tile* tile;
  int64_t length[SIDES];
  int64_t count;
  const float* gradient;
  float* gram[SIDES];  /* NULL for a side that is not rotated */
  float* basis[SIDES]; /* likewise */
} Matrix;

/* A 4-D convolution weight is flattened into one matrix. In other tensors, leading dimensions are batch dimensions. */
static int64_t length_of(const drawbar_parameter* parameter, int side) {
  if (parameter->dimensions < 2) return 1;
  if (parameter->dimensions == 4) return side == LEFT ? parameter->shape[0] : parameter->count / parameter->shape[0];
  return parameter->shape[parameter->dimensions - SIDES + side];
}

/* The instance is the value of "max_precond_dim", since describe_needs gets no options. */
static drawbar_status create(const drawbar_setup* setup, void** instance) {
  int64_t* longest = malloc(sizeof(int64_t));
  if (longest == NULL) return drawbar_fail(DRAWBAR_FAILURE, "out of memory");
  *longest = (int64_t)setup->options[MAX_DIMENSION]->number;
  *instance = longest;
  return drawbar_ok();
}

static void describe_needs(void* instance, const drawbar_parameter* parameter, drawbar_needs* needs) {
  const int64_t longest = *(const int64_t*)instance;
  const int64_t rows = parameter->count > 0 ? length_of(parameter, LEFT) : 1;
  const int64_t columns = parameter->count > 0 ? length_of(parameter, RIGHT) : 1;
  for (int side = LEFT; side < SIDES; ++side) {
    const int64_t length = side == LEFT ? rows : columns;
    if (rows == 1 || columns == 1 || length > longest) {
      needs->unused_slots |= (1U << (GRAMS + side)) | (1U << (BASES + side));
    } else {
      needs->whole = 1;
      needs->slot_counts[GRAMS + side] = parameter->count / (rows * columns) * length * length;
      needs->slot_counts[BASES + side] = needs->slot_counts[GRAMS + side];
    }
  }
}

static drawbar_buffer floats(const float* data, int64_t count) {
  return (drawbar_buffer){(float*)data, count, DRAWBAR_FP32, {DRAWBAR_CPU, 0}};
}

/* Computes c = a * b, or what the other fields of `product` make of it. */
static void multiply(const Matrix* matrix, const float* a, const float* b, float* c, drawbar_matmul product) {
  product.struct_size = sizeof(drawbar_matmul);
  product.a = floats(a, product.rows * product.inner);
  product.b = floats(b, product.inner * product.columns);
  product.c = floats(c, product.rows * product.columns);
  matrix->host->fail(matrix->tile, matrix->host->matmul(&product));
}

/* Rotates `values` into the eigenbasis, or back out of it. `to` may be `values` itself. */
static void rotate(const Matrix* matrix, const float* values, float* to, float* spare, int goes_back) {
  const int64_t rows = matrix->length[LEFT];
  const int64_t columns = matrix->length[RIGHT];
  const size_t bytes = (size_t)matrix->count * sizeof(float);
  if (matrix->basis[LEFT] != NULL) {
    multiply(
        matrix, matrix->basis[LEFT], values, spare,
        (drawbar_matmul){.rows = rows, .columns = columns, .inner = rows, .a_is_transposed = !goes_back, .alpha = 1});
  } else {
    memcpy(spare, values, bytes);
  }
  if (matrix->basis[RIGHT] != NULL) {
    multiply(
        matrix, spare, matrix->basis[RIGHT], to,
        (drawbar_matmul){.rows = rows, .columns = columns, .inner = columns, .b_is_transposed = goes_back, .alpha = 1});
  } else {
    memcpy(to, spare, bytes);
  }
}

/* `first` is the matrix's first element in its tile, and `scratch` has room for three matrices. */
static void move_weights(const drawbar_step* step, const Matrix* matrix, int64_t first, float* scratch) {
  const double* betas = step->options[BETAS]->numbers;
  const float beta1 = (float)betas[0];
  const float beta2 = (float)betas[1];
  const float share1 = (float)(1 - betas[0]);
  const float share2 = (float)(1 - betas[1]);
  const float correction1 = (float)(1 / (1 - pow(betas[0], (double)(step->number - 1))));
  const float correction2 = (float)(1 / (1 - pow(betas[1], (double)(step->number - 1))));
  const float lr = (float)step->options[LR]->number;
  const float eps = (float)step->options[EPS]->number;
  const float decay = (float)step->options[WEIGHT_DECAY]->number;
  const int64_t count = matrix->count;
  float* weight = matrix->tile->weight + first;
  float* mean = matrix->tile->state[FIRST_MOMENT] + first;
  float* square = matrix->tile->state[SECOND_MOMENT] + first;
  float* rotated_gradient = scratch;
  float* direction = scratch + count;
  float* spare = scratch + (2 * count);

  for (int64_t i = 0; i < count; ++i) mean[i] = (beta1 * mean[i]) + (share1 * matrix->gradient[i]);
  rotate(matrix, matrix->gradient, rotated_gradient, spare, 0);
  rotate(matrix, mean, direction, spare, 0);
  for (int64_t i = 0; i < count; ++i) {
    square[i] = (beta2 * square[i]) + (share2 * rotated_gradient[i] * rotated_gradient[i]);
    direction[i] *= correction1 / (sqrtf(square[i] * correction2) + eps);
  }
  rotate(matrix, direction, direction, spare, 1);
  for (int64_t i = 0; i < count; ++i) weight[i] -= lr * (direction[i] + (decay * weight[i]));
}

static int refreshes_bases(const drawbar_step* step) {
  return step->number > 1 && (step->number - 1) % (int64_t)step->options[FREQUENCY]->number == 0;
}

/* After the first step, one round of power iteration and a QR decomposition keep the basis up to date. */
static void update_side(const drawbar_step* step, const Matrix* matrix, int side, float* spare) {
  const int64_t length = matrix->length[side];
  const double beta2 = step->options[BETAS]->numbers[1];
  const drawbar_buffer basis = floats(matrix->basis[side], length * length);
  multiply(matrix, matrix->gradient, matrix->gradient, matrix->gram[side],
           (drawbar_matmul){.rows = length,
                            .columns = length,
                            .inner = matrix->count / length,
                            .a_is_transposed = side == RIGHT,
                            .b_is_transposed = side == LEFT,
                            .alpha = (float)(1 - beta2),
                            .beta = (float)beta2});
  if (step->number == 1) {
    const drawbar_eigen eigen = {.struct_size = sizeof(drawbar_eigen),
                                 .a = floats(matrix->gram[side], length * length),
                                 .vectors = basis,
                                 .size = length};
    matrix->host->fail(matrix->tile, matrix->host->symmetric_eigen(&eigen));
  } else if (refreshes_bases(step)) {
    multiply(matrix, matrix->gram[side], matrix->basis[side], spare,
             (drawbar_matmul){.rows = length, .columns = length, .inner = length, .alpha = 1});
    const drawbar_qr qr = {.struct_size = sizeof(drawbar_qr),
                           .a = floats(spare, length * length),
                           .q = basis,
                           .rows = length,
                           .columns = length};
    matrix->host->fail(matrix->tile, matrix->host->qr(&qr));
  }
}

static void update(void* instance, const drawbar_step* step, const drawbar_tile* tile) {
  (void)instance;
  Matrix matrix = {.host = step->host, .tile = tile, .length = {1, tile->count}};
  const int is_rotated = tile->state[BASES + LEFT] != NULL || tile->state[BASES + RIGHT] != NULL;
  for (int side = LEFT; side < SIDES && is_rotated; ++side) matrix.length[side] = length_of(tile->parameter, side);
  matrix.count = matrix.length[LEFT] * matrix.length[RIGHT];

  int64_t room = 3 * matrix.count;
  for (int side = LEFT; side < SIDES && refreshes_bases(step); ++side) {
    const int64_t square = matrix.length[side] * matrix.length[side];
    if (tile->state[BASES + side] != NULL && square > room) room = square;
  }
  float* scratch = step->host->scratch(tile, room * (int64_t)sizeof(float));
  if (scratch == NULL) return;

  for (int64_t index = 0; index * matrix.count < tile->count; ++index) {
    matrix.gradient = tile->gradient + (index * matrix.count);
    for (int side = LEFT; side < SIDES; ++side) {
      if (tile->state[BASES + side] == NULL) continue;
      matrix.gram[side] = tile->state[GRAMS + side] + (index * matrix.length[side] * matrix.length[side]);
      matrix.basis[side] = tile->state[BASES + side] + (index * matrix.length[side] * matrix.length[side]);
    }
    if (step->number > 1) move_weights(step, &matrix, index * matrix.count, scratch);
    for (int side = LEFT; side < SIDES; ++side) {
      if (matrix.basis[side] != NULL) update_side(step, &matrix, side, scratch);
    }
  }
}

static const drawbar_optimizer functions = {
    .struct_size = sizeof(drawbar_optimizer),
    .state_schema = "soap/1",
    .slots = slots,
    .update_tile = update,
    .describe_needs = describe_needs,
};

static const drawbar_plugin plugin = {
    DRAWBAR_PLUGIN_HEADER,
    .kind = "optimizer",
    .name = "soap",
    .version = DRAWBAR_VERSION,
    .summary = "AdamW in the eigenbasis of Shampoo's preconditioner",
    .options = options,
    .create = create,
    .destroy = free,
    .functions = &functions,
};

const drawbar_plugin* drawbar_plugin_entry(void) { return &plugin; }
