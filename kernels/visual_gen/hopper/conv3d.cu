// A convolution as a product. Its rows are patches of output positions, and its depth is the taps
// times the channels. Each tap loads the patch shifted, and TMA's zeros outside are the padding.
#include "hopper/matmul.cuh"

using namespace kernship;

// A patch has one line of 16 positions for each warp.
constexpr int kLine = 16;

struct Axis {
  int outputs, taps, stride, dilation;
  int padding;  // before the first element

  __device__ int offset(int tap) const { return tap * dilation - padding; }
};

template <class P, class T>
struct Patches : Matrices<P, T> {
  static constexpr int kLines = P::kRows / kLine;

  // With a stride of 2, odd lines and columns have maps of their own. `left` has the even ones.
  const CUtensorMap &odd_columns, &odd_lines, &odd_both;
  Axis frames, lines, columns;
  int channels;

  struct Place {
    int batch, frame, line, column;
  };

  __device__ Place place_of(const Tile& tile) const {
    const u32 across = (columns.outputs - 1) / kLine + 1, down = (lines.outputs - 1) / kLines + 1;
    const u32 patch = tile.row / P::kRows, band = patch / across, frame = band / down;
    return {int(frame / frames.outputs), int(frame % frames.outputs), int(band % down * kLines),
            int(patch % across * kLine)};
  }

  template <int Depth>
  __device__ auto loader(const Tile& tile) const {
    return [this, at = place_of(tile), channel = 0, tap = 0, t = 0, y = 0, x = 0](
               u32 to, Barrier done) mutable {
      const int dy = lines.offset(y), dx = columns.offset(x);
      const int y_shift = lines.stride - 1, x_shift = columns.stride - 1;
      const CUtensorMap& map = dy & y_shift ? (dx & x_shift ? odd_both : odd_lines)
                                            : (dx & x_shift ? odd_columns : this->left);
      load_tile(to, done, map, channel, at.column + (dx >> x_shift), at.line + (dy >> y_shift),
                at.frame * frames.stride + frames.offset(t), at.batch);
      const int2 loaded = make_int2(channel, tap);
      if ((channel += Depth) >= channels) {
        channel = 0, ++tap;
        if (++x == columns.taps) x = 0, ++y;
        if (y == lines.taps) y = 0, ++t;
      }
      return loaded;
    };
  }

  __device__ void store(Staging<P::kSlabs>& staging, const Tile& tile, int warp,
                        const float (&sums)[P::kColumns / 2]) const {
    const Place at = place_of(tile);
    if (tile.row >= tile.end || at.line + warp >= lines.outputs) return;
    const int line = (at.batch * frames.outputs + at.frame) * lines.outputs + at.line + warp;
    const int first = line * columns.outputs;
    Matrices<P, T>::store(staging, {0, first + at.column, first + columns.outputs, tile.column}, 0,
                          sums);
  }
};

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    conv3d(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap odd_columns,
           const __grid_constant__ CUtensorMap odd_lines,
           const __grid_constant__ CUtensorMap odd_both, const __grid_constant__ CUtensorMap weight,
           const __grid_constant__ CUtensorMap y_map, T* y, const T* bias, int rows, int patches,
           int width, int channels, int blocks,  //
           int frames, int frame_taps, int frame_stride, int frame_dilation, int frame_padding,
           int lines, int line_taps, int line_stride, int line_dilation, int line_padding,
           int columns, int column_taps, int column_stride, int column_dilation,
           int column_padding) {
  const Patches<P, T> route{{x, {y_map, y, width}, rows},
                            odd_columns,
                            odd_lines,
                            odd_both,
                            {frames, frame_taps, frame_stride, frame_dilation, frame_padding},
                            {lines, line_taps, line_stride, line_dilation, line_padding},
                            {columns, column_taps, column_stride, column_dilation, column_padding},
                            channels};
  matmul<P>(route, weight, blocks, DenseSchedule<P>{patches * P::kRows, P::across(width)},
            PlainProduct<T, P>{bias});
}
