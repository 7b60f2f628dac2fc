target_sources(moefuse PRIVATE logits.cu route.cu router.cpp)
