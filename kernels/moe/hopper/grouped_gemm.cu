// Runs of rows, each times its own weights.
#include "hopper/matmul.cuh"

using namespace kernship;

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    grouped_gemm(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap weights,
                 const __grid_constant__ CUtensorMap y_map, T* y, int rows, int width, int blocks,
                 const int* ends, int groups) {
  matmul<P>(Matrices<P, T>{x, {y_map, y, width}, rows}, weights, blocks,
            GroupedSchedule<P>{ends, groups, rows, P::across(width)}, PlainProduct<T, P>{nullptr});
}
