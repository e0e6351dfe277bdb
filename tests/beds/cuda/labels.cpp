// What a CPU build of torch lacks before it will believe in a CUDA device: a device guard, hooks
// that say that CUDA is built, and a way to relabel a host or meta tensor as one on the device.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

DeviceIndex current = 0;
DeviceIndex count = 1;

// Operators finish before they return, so there is one stream and every event has happened.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  Device getDevice() const override { return {c10::kCUDA, current}; }
  Device exchangeDevice(Device) const override { return getDevice(); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  DeviceIndex deviceCount() const noexcept override { return count; }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

void label_storage(c10::StorageImpl* storage, Device device) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

void label(c10::TensorImpl* tensor, Device device) {
  c10::Storage storage = tensor->storage();
  label_storage(storage.unsafeGetStorageImpl(), device);
  tensor->set_storage_keep_dtype(storage);  // This takes over the storage's device.
  tensor->_change_backend_component_keys(device);
}

Device backing(const c10::StorageImpl* storage) {
  return storage->allocator() == c10::GetAllocator(c10::kMeta) ? c10::kMeta : c10::kCPU;
}

}  // namespace

extern "C" {

void install(int index, int devices) {
  current = index;
  count = devices;
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)].store(new Guard());
  // torch has made its hooks by the time it is imported, so ours are built in their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
}

void mask(c10::TensorImpl* tensor) { label(tensor, {c10::kCUDA, current}); }
void unmask(c10::TensorImpl* tensor) {
  label(tensor, backing(tensor->storage().unsafeGetStorageImpl()));
}
void mask_storage(c10::StorageImpl* storage) { label_storage(storage, {c10::kCUDA, current}); }
void unmask_storage(c10::StorageImpl* storage) { label_storage(storage, backing(storage)); }
}
