find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(dnnl REQUIRED)
find_package(hwy REQUIRED)

whelp_backend(cpu DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)
