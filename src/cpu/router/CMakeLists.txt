target_sources(moefuse PRIVATE router.cpp)
