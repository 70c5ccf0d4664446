find_package(OpenMP REQUIRED COMPONENTS CXX) find_package(dnnl REQUIRED)

    whelp_backend(cpu DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)
