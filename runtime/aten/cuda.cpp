// GPUs and CUDA graphs. CUDA's own functions are looked up in the libraries that libtorch has
// loaded, so that Batchlift never brings in a second CUDA runtime.
#include "aten/cuda.h"

#include "aten/common.hpp"
#include "aten/compat.hpp"

#include <dlfcn.h>

#ifdef BATCHLIFT_CUDA_GRAPHS
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#endif

using namespace shim;

namespace {

// Null unless `library`, or one that it needs, is loaded and has the function.
template <typename Function> Function *find_in(const char *library, const char *name) {
    void *loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Function *>(loaded ? dlsym(loaded, name) : nullptr);
}

bool has_cuda_library() {
    return dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
}

template <typename... Results> bool ask_driver(const char *name, int index, Results... results) {
    const auto find = find_in<int(int *, int)>("libcuda.so.1", "cuDeviceGet");
    const auto ask = find_in<int(Results..., int)>("libcuda.so.1", name);
    int device = 0;
    return find && ask && find(&device, index) == 0 && ask(results..., device) == 0;
}

} // namespace

const char *shim_gpu_model(int index) {
    thread_local char model[256];
    if (!has_cuda_library())
        return nullptr;
    return ask_driver("cuDeviceGetName", index, +model, int{sizeof model}) ? model : "unknown GPU";
}

uint64_t shim_gpu_memory(int index) {
    static std::atomic<uint64_t> known[std::numeric_limits<c10::DeviceIndex>::max() + 1];
    size_t bytes = known[index];
    if (bytes == 0 && has_cuda_library() && ask_driver("cuDeviceTotalMem_v2", index, &bytes))
        known[index] = bytes;
    return bytes;
}

uint64_t shim_cuda_settings(void) {
    const at::Context &context = at::globalContext();
    uint64_t word = 0;
    for (const bool setting :
         {compat::products_use_tf32(), compat::convolutions_use_tf32(), context.userEnabledCuDNN(),
          context.deterministicCuDNN(), context.deterministicAlgorithms()})
        word = word << 1 | setting;
    return word;
}

#ifdef BATCHLIFT_CUDA_GRAPHS

#define CUDA_FUNCTION(name) find_in<decltype(name)>("libtorch_cuda.so", #name)

struct shim_cuda_graph {
    at::cuda::CUDAGraph graph;
    c10::Event last_use{c10::kCUDA};
    c10::DeviceIndex index;
};

namespace {

// Other threads may go on using the device meanwhile.
constexpr auto capture_mode = cudaStreamCaptureModeThreadLocal;

// cuBLAS keeps a workspace for each stream that it has seen, so one serves all captures.
c10::cuda::CUDAStream capture_stream(c10::DeviceIndex index) {
    static std::map<c10::DeviceIndex, c10::cuda::CUDAStream> streams;
    if (!streams.contains(index))
        streams.emplace(index, c10::cuda::getStreamFromPool(true, index));
    return streams.at(index);
}

void make_wait(c10::Stream later, c10::Stream earlier) {
    c10::Event event(c10::kCUDA);
    event.record(earlier);
    event.block(later);
}

// libtorch cannot end a capture that has gone wrong: its allocator and its generator would stay in
// their capturing states for good. So that capture is exchanged for a sound one, of one memset.
void restart_capture(cudaStream_t stream, void *spare_byte) {
    cudaGraph_t spoiled = nullptr;
    CUDA_FUNCTION(cudaStreamEndCapture)(stream, &spoiled);
    if (spoiled)
        CUDA_FUNCTION(cudaGraphDestroy)(spoiled);
    CUDA_FUNCTION(cudaGetLastError)();
    CUDA_FUNCTION(cudaStreamBeginCapture)(stream, capture_mode);
    CUDA_FUNCTION(cudaMemsetAsync)(spare_byte, 0, 1, stream);
}

bool capture(at::cuda::CUDAGraph &graph, cudaStream_t stream, shim_cuda_work work, void *context) {
    const c10::DataPtr spare = c10::GetAllocator(c10::kCUDA)->allocate(1);
    graph.capture_begin({0, 0}, capture_mode);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const bool sound = work(context) &&
                       CUDA_FUNCTION(cudaStreamIsCapturing)(stream, &status) == cudaSuccess &&
                       status == cudaStreamCaptureStatusActive;
    if (!sound)
        restart_capture(stream, spare.get());
    graph.capture_end();
    return sound;
}

} // namespace

bool shim_can_use_cuda_graphs(int index) {
    static const auto is_capturing = CUDA_FUNCTION(cudaStreamIsCapturing);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusInvalidated;
    guarded([&] {
        if (is_capturing)
            is_capturing(c10::cuda::getCurrentCUDAStream(index), &status);
    });
    return status == cudaStreamCaptureStatusNone;
}

shim_cuda_graph *shim_cuda_graph_new(int index, shim_cuda_work warm_up, shim_cuda_work work,
                                     void *context) {
    return guarded_pointer([&] {
        static std::mutex one_at_a_time;
        const std::lock_guard lock(one_at_a_time);
        const c10::cuda::CUDAStream own = capture_stream(index);
        const c10::Stream callers = c10::cuda::getCurrentCUDAStream(index);
        make_wait(own, callers);
        const c10::StreamGuard guard(own);
        auto made = std::make_unique<shim_cuda_graph>();
        made->index = static_cast<c10::DeviceIndex>(index);
        const bool captured = warm_up(context) && capture(made->graph, own, work, context);
        make_wait(callers, own);
        TORCH_CHECK(captured, "the kernels cannot be captured as a CUDA graph");
        return made.release();
    });
}

bool shim_cuda_graph_replay(shim_cuda_graph *graph, shim_cuda_work before, shim_cuda_work after,
                            void *context) {
    return guarded([&] {
        const c10::Stream stream = c10::cuda::getCurrentCUDAStream(graph->index);
        graph->last_use.block(stream);
        if (before(context)) {
            graph->graph.replay();
            after(context);
        }
        graph->last_use.record(stream);
    });
}

void shim_cuda_graph_free(shim_cuda_graph *graph) {
    if (graph)
        guarded([&] { graph->last_use.synchronize(); });
    delete graph;
}

#else

bool shim_can_use_cuda_graphs(int) {
    return false;
}

shim_cuda_graph *shim_cuda_graph_new(int, shim_cuda_work, shim_cuda_work, void *) {
    shim_set_error("Batchlift was built without CUDA graphs", SHIM_NOT_IMPLEMENTED);
    return nullptr;
}

bool shim_cuda_graph_replay(shim_cuda_graph *, shim_cuda_work, shim_cuda_work, void *) {
    return false;
}

void shim_cuda_graph_free(shim_cuda_graph *) {}

#endif
