import functools

import stepwell as sw


@functools.cache
def model():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


@sw.step
def embed(batch):
    return model().encode(batch)


@sw.step
def total(batches):
    return sum(int(vectors.argmax(1).sum()) for vectors in batches) + 0


@sw.pipeline
def main():
    texts = [f"Order {n} of {n % 17} items has shipped to district {n % 29}." for n in range(1000)]
    return total(embed.map([texts[start : start + 50] for start in range(0, 1000, 50)]))
