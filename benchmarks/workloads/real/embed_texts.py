import functools

import stepwell as sw


@functools.cache
def model():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


@sw.step
def embed(text):
    return model().encode(text)


@sw.step
def total(vectors):
    return sum(int(vector.argmax()) for vector in vectors) + 0


@sw.pipeline
def main():
    texts = [f"Order {n} of {n % 17} items has shipped to district {n % 29}." for n in range(1000)]
    return total(embed.map(texts))
